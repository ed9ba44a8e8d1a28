"""The teacher of a distillation run: its flags, loading it, and what the planner needs to know of it."""

from typing import Literal

import torch

from libs.finetuning.frozen import load_frozen, require_same_token_ids
from libs.finetuning.settings import FinetuneSettings
from libs.finetuning.source import ModelSource
from libs.kernels import Kernels
from libs.models import CausalLM
from libs.parallel import Mesh
from libs.training.planning.shapes import Shapes


class TeacherSettings(FinetuneSettings):
    """The base class for the settings of a recipe that trains a student beside a frozen teacher."""

    teacher_model: str = "HuggingFaceTB/SmolLM2-360M-Instruct"
    """The teacher: a model's folder or Hub name, an adapter, or a run. It needs the student's tokenizer, and may be of
    another family."""
    teacher_quantize: Literal["nf4"] | None = None
    """Keep the teacher's linear layers and experts in 4 bits, with bitsandbytes. --quantize is only for the student."""
    shard_teacher: bool = False
    """Spread the teacher over the ranks with FSDP2. By default each rank holds all of it, which is faster. With
    --fsdp "full_shard offload", its shards stay in CPU memory too."""

    free_on_resume = FinetuneSettings.free_on_resume | {"shard_teacher"}

    def load_teacher(self, student: ModelSource, mesh: Mesh) -> CausalLM:
        """Every rank must call this, before `run.start`."""
        return load_frozen(student, mesh, self.teacher_model, shard=self.shard_teacher, nf4=bool(self.teacher_quantize))

    def check_teacher(self) -> None:
        """For a dry run: refuse a teacher with another tokenizer. A plan needs only configs, so there may be none."""
        student, teacher = ModelSource(self, weights=False), self._teacher_without_weights()
        if student.base.has_tokenizer and teacher.base.has_tokenizer:
            require_same_token_ids(student, teacher, self.teacher_model)

    def teacher_shapes(self, dtype: torch.dtype) -> Shapes:
        teacher = self._teacher_without_weights()
        model = teacher.skeleton(Kernels("torch"), dtype, self.seq_len).requires_grad_(False)
        return Shapes.of(model, dtype, quantize=teacher.nf4 or bool(self.teacher_quantize))

    def _teacher_without_weights(self) -> ModelSource:
        return ModelSource.open(self.teacher_model, trust_remote_code=self.trust_remote_code, weights=False)
