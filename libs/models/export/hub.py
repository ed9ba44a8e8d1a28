"""Uploading an export to the Hugging Face Hub."""

import logging
import os
from pathlib import Path

from libs.errors import UserError, first_line
from libs.models.download import ADAPTER_CONFIG
from libs.models.export.allowed import MODELFILE, TOKENIZER_FILES, WEIGHT_FILES, ready_to_send
from libs.models.pretrained import GENERATION_CONFIG

logger = logging.getLogger(__name__)

# An earlier upload's files of these names would be loaded in place of the new ones, or on top of them.
_REPLACED = (*WEIGHT_FILES, *TOKENIZER_FILES, ADAPTER_CONFIG, "config.json", GENERATION_CONFIG, MODELFILE)


class HubRepository:
    """A model repository that the logged-in user may write to. It need not exist yet.

    Create this before the export, so that a bad name or a missing login is reported at once. Nothing changes on the
    Hub until `upload`. `name` is "owner/model", or "model" for the user's own account.
    """

    def __init__(self, name: str) -> None:
        from huggingface_hub import HfApi, errors, get_token
        from huggingface_hub.utils import validate_repo_id

        flag = f"--push_to_hub {name}"
        try:
            validate_repo_id(name)
        except errors.HFValidationError:
            raise UserError(
                f"{flag}: that is not a repository name. Write OWNER/MODEL or MODEL, with letters, digits, -, _ and ."
            ) from None
        if not get_token():
            raise UserError(f"{flag}: you are not logged in to Hugging Face. Run `hf auth login`, or set HF_TOKEN.")
        self._api = HfApi(endpoint=os.environ.get("HF_ENDPOINT"))
        try:
            user = self._api.whoami()
        except Exception as error:  # The HTTP library's errors share no base class with the Hub's.
            if getattr(getattr(error, "response", None), "status_code", None) == 401:
                raise UserError(f"{flag}: the Hub rejects your token. Run `hf auth login` with a new one.") from None
            raise UserError(f"{flag}: the Hub cannot be reached ({first_line(error)}). Check the network.") from None
        if user.get("auth", {}).get("accessToken", {}).get("role") == "read":
            raise UserError(f"{flag}: your token is read-only. Run `hf auth login` with a token that may write.")
        owner, _, model = name.rpartition("/")
        owners = [user["name"], *(org["name"] for org in user.get("orgs", []) if org.get("roleInOrg") != "read")]
        if owner and owner.lower() not in map(str.lower, owners):
            raise UserError(f"{flag}: you may write to {', '.join(owners)}, but not to {owner}.")
        self.name = f"{owner or user['name']}/{model}"

    def upload(self, folder: str | Path) -> str:
        """Upload the export in `folder` in place of the repository's model, and return the repository's URL.

        Only the model's files and its card are sent, with no local path. A new repository is private.
        """
        folder = Path(folder).expanduser()
        with ready_to_send(folder) as files:
            try:
                url = self._api.create_repo(self.name, private=True, exist_ok=True)
                self._api.upload_folder(
                    repo_id=self.name,
                    folder_path=files,
                    delete_patterns=list(_REPLACED),
                    commit_message="Upload with Ladle",
                )
            except Exception as error:
                raise UserError(
                    f"The upload to {self.name} failed ({first_line(error)}). The export in {folder} is complete. "
                    "To try again, run the same command with a new --output_dir."
                ) from None
        logger.info("Uploaded to %s", url)
        return str(url)
