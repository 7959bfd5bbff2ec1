"""The shape of a suite file. What depends on the op is checked by the loader."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from conformance.files.document import Strict, Text, Texts, listed
from conformance.references import JUDGE


class SourceModel(Strict):
    """Real tensors, in place of generated inputs."""

    file: Text = Field(min_length=1, description="A safetensors, GGUF or npz file: beside the suite, or in `hub`.")
    hub: Text | None = Field(None, description="A Hugging Face repo.")
    revision: Text | None = Field(None, description="A branch, tag or commit of that repo.")
    tensors: Texts = Field(["*"], min_length=1, description="Names or patterns; a case for each.")
    arguments: dict[str, Text] = Field({}, description="Or else the tensor for each of the op's arguments.")


class EntryModel(Strict):
    """A case for each op, input and combination of parameters."""

    op: Texts = Field(min_length=1)
    profile: Text = Field("quick", description="The smallest profile that holds these cases.")
    inputs: Texts | None = Field(None, min_length=1, description="Kinds of input; the op's first if left out.")
    grid: dict[str, Any] = Field({}, description="Parameter values; a case for each combination.")
    each: Annotated[list[dict[str, Any]], BeforeValidator(listed)] = Field(
        [{}], min_length=1, description="Further grids, each crossed with `grid`."
    )
    fit: Texts | None = Field(
        None,
        min_length=1,
        description="In place of a grid: `all`, or the kinds of case to fit to each method's claims.",
    )
    source: SourceModel | None = None
    reference: Text = Field(JUDGE, description="The library to agree with.")
    requires: Texts | None = Field(None, min_length=1, description="Hardware and software, such as `sm>=89`.")
    atol: float | None = Field(None, ge=0, description="A tolerance, checked on top of the derived limits.")
    rtol: float | None = Field(None, ge=0, description="A tolerance, checked on top of the derived limits.")
    nmse: float | None = Field(None, gt=0, description="A limit on Σe²/Σr², checked on top of the derived limits.")


class SuiteModel(Strict):
    """A suite of quant-conformance."""

    format: int = Field(1, ge=1, le=1)
    suite: Text = Field(min_length=1, description="Its name in results.")
    description: Text | None = None
    define: Any = Field(None, description="A place for YAML anchors.")
    cases: Annotated[list[Any], BeforeValidator(lambda value: [] if value is None else listed(value))] = Field(
        min_length=1
    )
