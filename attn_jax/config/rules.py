"""What a setting may do on a resume and in a fine-tune. `schema.py` says both for every key."""

import dataclasses
import enum
from typing import Any, NamedTuple


class OnResume(enum.Enum):
    """Under the first three, a run keeps its value unless the user gives another."""

    FIXED = "may not change: the weights, the place in the data or the best score would mean something else"
    WHILE_TRAINING = "may change as long as there are updates left to make"
    ANY_TIME = "may change even in a finished run"
    EACH_START = "belongs to one start, so a resume does not take it over"
    EACH_HOST = "belongs to one start on one host. If it names a file, the file's content is compared"
    OWN_CODE = "describes the user's own code, which each start looks at anew"

    @property
    def is_kept(self) -> bool:
        return self in (OnResume.FIXED, OnResume.WHILE_TRAINING, OnResume.ANY_TIME)


class InFineTune(enum.Enum):
    PARENTS = "must be the parent's, as its weights depend on it"
    INHERITED = "is the parent's, unless the user or a preset chooses another"
    SUITED = "is what suits a published parent, unless the user gives another"
    OWN = "has nothing to do with the parent"


class ChosenBy(enum.Flag):
    """What in training may choose the value, where the user gives none."""

    NOTHING = 0
    TEXT = enum.auto()  # what the corpus shows
    BUDGET = enum.auto()  # `train.minutes`
    FIT = enum.auto()  # `train.fit`


class Rules(NamedTuple):
    on_resume: OnResume
    in_fine_tune: InFineTune
    chosen_by: ChosenBy = ChosenBy.NOTHING
    is_incidental: bool = False  # it says where or how fast a run goes, and not what it learns


def setting(
    default: Any,
    on_resume: OnResume,
    in_fine_tune: InFineTune,
    chosen_by: ChosenBy = ChosenBy.NOTHING,
    *,
    incidental: bool = False,
    **bounds: float | str,
) -> Any:
    """Declares a field of the schema. `bounds` are pydantic's, such as `ge=1`."""
    rules = Rules(on_resume, in_fine_tune, chosen_by, incidental)
    return dataclasses.field(default=default, metadata={"rules": rules, **bounds})
