from dataclasses import dataclass

from uda_nb.components.schedules import adversarial_ramp
from uda_nb.data.batches import Batch
from uda_nb.methods.adversarial import entropy
from uda_nb.methods.registry import register
from uda_nb.training.method import Losses, Method


@dataclass(eq=False)
class InformationMaximisation(Method):
    """Sure of each image, and varied over the batch."""

    gamma: float = 1.0

    target_views = ("weak",)

    def losses(self, batch: Batch) -> Losses:
        labelled, target = self.embed_together(batch.labelled, batch.target[0])
        logits = self.head.classify(target)
        overall = logits.log_softmax(1).logsumexp(0, keepdim=True)
        information = entropy(overall).mean() - entropy(logits).mean()
        weight = self.gamma * adversarial_ramp(batch.progress)
        return self.supervised(labelled, batch) | {"information": -weight * information}


register("infomax", InformationMaximisation)
