"""The shape of a suite file. What depends on the op is checked by the loader."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from conformance.references import JUDGE

# A single value stands for a list of one.
Listed = BeforeValidator(lambda value: value if isinstance(value, list) else [value])


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class SourceModel(Strict):
    file: str = Field(description="A safetensors, GGUF or npz file: relative to the suite, or inside `hub`.")
    hub: str | None = Field(None, description="A Hugging Face repo.")
    revision: str | None = None
    tensors: Annotated[list[str], Listed] = Field(["*"], description="Names or patterns; a case for each.")
    arguments: dict[str, str] = Field({}, description="Or else the tensor for each of the op's arguments.")


class EntryModel(Strict):
    op: Annotated[list[str], Listed] = Field(min_length=1)
    profile: str = "quick"
    inputs: Annotated[list[str], Listed] | None = Field(None, min_length=1, description="Patterns; normal if left out.")
    grid: dict[str, Any] = Field({}, description="Parameter values; a case for each combination.")
    each: list[dict[str, Any]] = Field([{}], min_length=1, description="Further grids, each crossed with `grid`.")
    source: SourceModel | None = None
    reference: str = JUDGE
    requires: str | None = None
    atol: float | None = Field(None, ge=0)
    rtol: float | None = Field(None, ge=0)
    nmse: float | None = Field(None, gt=0)


class SuiteModel(Strict):
    format: int = Field(1, le=1)
    suite: str
    description: str = ""
    define: Any = Field(None, description="A place for YAML anchors.")
    cases: list[Any] = Field(min_length=1)
