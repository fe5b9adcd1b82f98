"""What a method may know about the model that it runs on."""

from abc import ABC, abstractmethod


class ModelFacts(ABC):
    """Each fact is worked out when it is first needed."""

    name: str
    dtype: str

    @property
    @abstractmethod
    def signature(self) -> tuple[float, ...]:
        """A few weights from all over the model. Models that differ may share it."""

    @property
    @abstractmethod
    def saved_hash(self) -> str | None:
        """Of the files that it was loaded from. None for a model that was given as an object, or edited."""

    @abstractmethod
    def values_hash(self, dtype: str) -> str:
        """Of its tensors in memory, rounded to `dtype`."""
