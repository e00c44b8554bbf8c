"""The base of all that a server sends. A newer server's fields and names are kept, and are no error."""

from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, SkipValidation

Names = TypeVar("Names")

# One of the names that this version knows, or any other at run time.
Open = Annotated[Names, SkipValidation]


class Model(BaseModel):
    model_config = ConfigDict(extra="allow", frozen=True, defer_build=True)


class Event(Model):
    """Something that happened in a run. Each type's own fields are attributes too, such as `text`."""

    type: str
    run: str
    # Only stored events have these two.
    seq: int | None = None
    at_ms: int | None = None

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
