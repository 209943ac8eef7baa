from dataclasses import dataclass

from uda_nb.methods.adversarial import entropy
from uda_nb.methods.registry import METHODS, register


@dataclass(eq=False)
class SdaTclWithEntropy(METHODS["sda-tcl"]):
    gamma: float = 0.1

    def losses(self, batch):
        logits = self.head.classify(self.embed(batch.target[0]))
        return super().losses(batch) | {"entropy": self.gamma * entropy(logits).mean()}


register("subclass", SdaTclWithEntropy)
