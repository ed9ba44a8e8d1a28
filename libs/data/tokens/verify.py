"""Verifies stored token files and tokenizers by reading them in full. `ladle doctor PATH` calls this."""

from pathlib import Path

from libs.data.tokens.checksums import digest_of, read_chunks
from libs.data.tokens.files import TokenFile, is_token_file
from libs.data.tokens.saved import MANIFEST, find_manifest, read_manifest
from libs.data.tokens.writer import DEV_FILE, TRAIN_FILE
from libs.errors import UserError


def verify_tokens(path: Path) -> list[str]:
    """Verifies a token file, or the token files and the saved tokenizer that are directly in a folder.

    Returns one sentence for each thing that was checked. Raises a UserError that names every damaged file.
    """
    if not path.exists():
        raise UserError(f"{path}: no such file or folder.")
    if path.is_dir():
        files = [*filter(_holds_tokens, sorted(path.iterdir())), *filter(None, [find_manifest(path)])]
    elif is_token_file(path):
        files = [path]
    else:
        raise UserError(f"{path}: is not a token file, so there is nothing to verify.")
    results, faults = [], []
    for file in files:
        try:
            results.append(_verify_tokenizer(file) if file.name == MANIFEST else _verify_file(file))
        except UserError as error:
            faults.append(str(error))
    if faults:
        raise UserError("\n".join(faults))
    return results


def _holds_tokens(path: Path) -> bool:
    is_weights = path.name.startswith(("pytorch_model", "adapter_model", "training_args"))
    return path.suffix.lower() in (".bin", ".npy") and path.is_file() and not is_weights


def _verify_tokenizer(manifest: Path) -> str:
    if "checksums" in read_manifest(manifest):
        return f"{manifest.parent}: intact."
    return f"{manifest.parent}: has no checksums, so it was not verified."


def _verify_file(path: Path) -> str:
    file = TokenFile.open(path)
    intact = f"{path}: intact, {file.tokens:,} tokens."
    if "checksum" in file.header:
        file.verify()
        file.verify_block_checksums()
        return intact if file.has_block_checksums else f"{intact} Its block checksums are missing."
    if "digest" in file.header:
        # Files from before there were checksums still have a digest of their ids. In a train.bin from prepare.py, the
        # digest also covers the ids that were then moved to dev.bin.
        may_be_cut = "source" in file.header and "skipped_records" in file.header
        dev = path.with_name(DEV_FILE)
        rest = [TokenFile.open(dev)] if may_be_cut and path.name == TRAIN_FILE and dev.is_file() else []
        rest = [other for other in rest if other.header.get("source") == file.header["source"]]
        chunks = (chunk for one in (file, *rest) for chunk in read_chunks(one.path, one.offset))
        if digest_of(chunks) == file.header["digest"]:
            return intact
        if rest or not may_be_cut:
            what = f"its ids and those of {DEV_FILE}" if rest else "its ids"
            raise UserError(f"{path}: is damaged: {what} do not match the header's digest. Copy or prepare it again.")
        return f"{path}: cannot be verified. Either it is damaged, or the {DEV_FILE} that was cut from it is missing."
    return f"{path}: has no checksum, so only its length was checked ({file.tokens:,} tokens)."
