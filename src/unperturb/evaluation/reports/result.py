"""What `evaluate` and `tune` return in Python."""

from collections import OrderedDict
from typing import Any

from unperturb.errors import require_extra
from unperturb.evaluation.reports.page import summary_html
from unperturb.evaluation.reports.tables import flat_results


class Report(dict[str, Any]):
    """The contents of report.json. In a notebook it displays as its verdict and a table."""

    def to_dataframe(self) -> Any:
        """The results as a pandas DataFrame, with the rows and columns of results.csv."""
        require_extra("pandas", "pandas", feature="to_dataframe")
        import pandas

        return pandas.DataFrame(flat_results(self))

    def _repr_html_(self) -> str:
        return summary_html(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """As a mapping that loads anywhere, even by `torch.load`, which trusts no class of ours."""
        return OrderedDict, (), None, None, iter(self.items())
