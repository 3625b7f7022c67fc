"""iBOT (Zhou et al. 2022): a student matches its own moving average, through masks and crops."""

import warnings
from copy import deepcopy

import torch
import torch.nn.functional as F
from lightly.models.modules import DINOProjectionHead
from lightly.models.utils import update_momentum
from lightly.utils.scheduler import cosine_schedule
from torch import Tensor

from pgfsl.encoders import Backbone
from pgfsl.ops.transfers import select, via_host
from pgfsl.training.objective import Means
from pgfsl.training.pretrain.config import IBOTOptions
from pgfsl.training.pretrain.tasks import Task, entropy, moments
from pgfsl.training.pretrain.trunk import Trunk
from pgfsl.training.pretrain.views import Batch

STUDENT_TEMP, FIRST_TEACHER_TEMP, TEMP_EPOCHS = 0.1, 0.04, 30
CENTRE_MOMENTUM = 0.9


class Network(torch.nn.Module):
    """A trunk, and the head that its global and patch tokens share."""

    def __init__(self, trunk: Trunk, options: IBOTOptions) -> None:
        super().__init__()
        self.trunk, width = trunk, options.head_width
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # of weight_norm
            self.head = DINOProjectionHead(
                trunk.channels,
                width,
                min(256, width // 4),
                options.head_outputs,
                norm_last_layer=False,
            )

    def embed(self, tokens: Tensor) -> Tensor:
        """The head up to its last layer."""
        return F.normalize(self.head.layers(tokens).float(), dim=-1)

    def logits(self, embedded: Tensor) -> Tensor:
        return self.head.last_layer(embedded).float()


class IBOT(Task):
    """The centres move once an update, by the whole batch's mean over all patches.

    lightly's losses would move them at every call, and by masked patches alone.
    """

    class_centre: Tensor
    patch_centre: Tensor

    def __init__(self, trunk: Trunk, options: IBOTOptions) -> None:
        super().__init__()
        self.options = options
        self.student, self.teacher = Network(trunk, options), Network(deepcopy(trunk), options)
        self.teacher.requires_grad_(False).load_state_dict(self.student.state_dict())
        self.register_buffer("class_centre", torch.zeros(options.head_outputs))
        self.register_buffer("patch_centre", torch.zeros(options.head_outputs))

    def forward(self, batch: Batch, epoch: int) -> Means:
        student, teacher, images = self.student, self.teacher, len(batch.labels)
        student.head.last_layer.requires_grad_(epoch > 1)
        pixels, masks = torch.cat(batch.pixels[:2]), batch.masks.flatten(0, 1)
        masked = via_host(
            lambda x: x.flatten(2).flatten(0, 1), batch.masks
        )  # [2 * images, patches]

        with torch.no_grad():
            features, patches = teacher.trunk(pixels)
            logits, embedded = teacher.logits(teacher.embed(features)), teacher.embed(patches)
            class_targets = self._sharpen(logits - self.class_centre, epoch)
            patch_targets = self._sharpen(
                teacher.logits(select(embedded, masked)) - self.patch_centre,
                epoch - self.options.unmasked_epochs,
            )
            means = moments(features) | {
                "class_logits": logits.mean(0),
                "patch_logits": teacher.logits(embedded.mean((0, 1))),  # that layer is linear
                "targets": class_targets.mean(0),
                "teacher_entropy": entropy(class_targets).mean(),
            }

        pooled, patches = student.trunk(pixels, batch.noise[:2].flatten(0, 1), masks)
        if local := batch.pixels[2:]:
            more, _ = student.trunk(torch.cat(local), batch.noise[2:].flatten(0, 1))
            pooled = torch.cat([pooled, more])
        of_class = class_loss(
            class_targets.unflatten(0, (-1, images)),
            student.logits(student.embed(pooled)).unflatten(0, (-1, images)),
        )
        logits = student.logits(student.embed(select(patches, masked)))
        of_patch = patch_loss(patch_targets, logits, masked)
        return {"loss": of_class + of_patch, "class_loss": of_class, "patch_loss": of_patch} | means

    def _sharpen(self, centred: Tensor, epoch: int) -> Tensor:
        warmed = min(max(epoch - 1, 0) / (TEMP_EPOCHS - 1), 1)
        temp = FIRST_TEACHER_TEMP + warmed * (self.options.teacher_temp - FIRST_TEACHER_TEMP)
        return (centred / temp).softmax(-1)

    def after_update(self, means: Means, step: int, steps: int) -> None:
        momentum = cosine_schedule(step, steps + 1, self.options.momentum, 1)
        update_momentum(self.student, self.teacher, momentum)
        self.class_centre.lerp_(means["class_logits"], 1 - CENTRE_MOMENTUM)
        self.patch_centre.lerp_(means["patch_logits"], 1 - CENTRE_MOMENTUM)

    def metrics(self, means: Means) -> dict[str, float]:
        """``information`` is 0 when all images get one target, be it flat or peaked."""
        information = entropy(means["targets"]) - means["teacher_entropy"]
        return super().metrics(means) | {"information": float(information)}

    def backbone(self) -> Backbone:
        return self.teacher.trunk.backbone


def class_loss(targets: Tensor, logits: Tensor) -> Tensor:
    """Each teacher view against every other student view. Both are ``[views, images, outputs]``."""
    log_p = (logits / STUDENT_TEMP).log_softmax(-1)
    others = log_p.sum(0) - log_p[: len(targets)]
    return -(targets * others).sum(-1).mean() / (len(logits) - 1)


def patch_loss(targets: Tensor, logits: Tensor, masked: Tensor) -> Tensor:
    """Averaged within each view, then over all. Rows are the true places of ``masked``."""
    losses = F.cross_entropy(logits / STUDENT_TEMP, targets, reduction="none")
    counts = via_host(lambda x: x.sum(1, keepdim=True).expand_as(x)[x], masked)
    return (losses / counts).sum() / len(masked)
