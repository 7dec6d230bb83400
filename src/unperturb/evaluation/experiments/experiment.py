"""What an experiment file says. docs/reproducing.md describes the format."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    FiniteFloat,
    StrictInt,
    StrictStr,
    model_validator,
)

Text = Annotated[StrictStr, Field(min_length=1, max_length=2000)]
_MOST_LINES = 200
SUITED = "auto"  # as a denoiser: for each method, the bundled one that suits it


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Role(_Table):
    """A place for a model. With no `default`, the rows that need it are only quoted until a user fills it."""

    kind: Literal["classifier", "denoiser", "method"]
    default: Text | None = None
    first_default: Text | None = None
    like: Text | None = None
    paper: Text | None = None
    where: Text | None = None
    download: Text | None = None
    resize: Annotated[StrictInt, Field(ge=1)] | None = None
    parameters: Annotated[FiniteFloat, Field(gt=0)] | None = None
    default_is_papers: bool = False

    def how_to_fill(self, name: str) -> str:
        flag = f"--{name} SPEC" if name == self.kind else f"--model {name}=SPEC"
        where = f" ({self.where})" if self.where else ""
        return f"Give {self.paper or f'a {self.kind}'}{where} as {flag}"


class Conditions(_Table):
    """What a cell measures. A column's replace a row's, and a row's the experiment's."""

    method: Text | None = None
    set: dict[str, Any] = Field(default_factory=dict)
    attack: Text | None = None
    attack_on: Text | None = None
    norm: Text | None = None
    eps: Text | float | None = None
    model: Text | None = None


class Column(Conditions):
    label: Text
    quoted: bool = False
    x: dict[Text, FiniteFloat] = Field(default_factory=dict)


class Row(Conditions):
    label: Text
    paper: list[StrictInt | FiniteFloat | Text] = Field(default_factory=list)
    line: Text | None = None
    x: dict[Text, FiniteFloat] = Field(default_factory=dict)


class Claim(_Table):
    """That one cell is above another, or with `within`, that they are at most so many points apart."""

    text: Text
    first: tuple[Text, Text]
    second: tuple[Text, Text]
    within: Annotated[FiniteFloat, Field(gt=0, le=100)] | None = None


class Experiment(_Table):
    title: Text
    source: Text | None = None
    data: Text | None = None
    shape: tuple[int, int, int] | None = None
    size: Annotated[Text, BeforeValidator(str)] = "auto"
    count: Annotated[int, Field(ge=1)] = 512
    draws: Annotated[int, Field(ge=1)] = 1
    figure: Literal["curves", "cost", "grid", "noise-map", "spectrum"] | None = None
    departures: list[Text] = Field(default_factory=list)
    notes: list[Text] = Field(default_factory=list)
    models: dict[Text, Role] = Field(default_factory=dict)
    defaults: Conditions = Conditions()
    columns: Annotated[list[Column], Field(min_length=1, max_length=_MOST_LINES)]
    rows: Annotated[list[Row], Field(min_length=1, max_length=_MOST_LINES)]
    claims: list[Claim] = Field(default_factory=list)

    @property
    def conditions(self) -> list[Conditions]:
        return [self.defaults, *self.rows, *self.columns]

    def in_format_1(self) -> Self:
        """With the models that a run folder of format 1 began with, and without the resizing that it lacked."""
        models = {
            name: role.model_copy(update={"default": role.first_default or role.default, "resize": None})
            for name, role in self.models.items()
        }
        return self.model_copy(update={"models": models})

    @model_validator(mode="after")
    def _labels_agree(self) -> Self:
        rows, columns = [row.label for row in self.rows], [column.label for column in self.columns]
        for labels in (rows, columns):
            if twice := next((label for label in labels if labels.count(label) > 1), None):
                raise ValueError(f"the label {twice!r} is used twice")
        for row in self.rows:
            if row.paper and len(row.paper) != len(columns):
                raise ValueError(f'{row.label!r} needs a paper figure, or "-", for each of {len(columns)} columns')
        for place in (place for claim in self.claims for place in (claim.first, claim.second)):
            if place[0] not in rows or place[1] not in columns:
                raise ValueError(f"a claim names {list(place)}, which is not a row's label and a column's")
        if self.figure == "curves" and not (all(r.x for r in self.rows) or all(c.x for c in self.columns)):
            raise ValueError("curves need an x in every row, or in every column")
        return self

    @model_validator(mode="after")
    def _models_are_declared(self) -> Self:
        for name in (each.model for each in self.conditions):
            if name is not None and name not in self.models:
                raise ValueError(f"the model {name!r} is not under [models]")
        for name, role in self.models.items():
            if name in ("classifier", "denoiser") and role.kind != name:
                raise ValueError(f"the model {name!r} must be of that kind")
            if role.like is not None and (role.like != role.kind or role.like == name or role.kind == "method"):
                raise ValueError(f'{name!r} can only be like the "classifier" or the "denoiser", of its own kind')
        return self
