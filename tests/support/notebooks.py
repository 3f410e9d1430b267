"""Execution of a notebook's cells in this process, where they reuse the programs that other tests have compiled."""

import ast
import json
import re

from tests.support import ROOT

COLABS = ROOT / "colabs"


def read_code_cells(name):
    cells = json.loads((COLABS / f"{name}.ipynb").read_text("utf-8"))["cells"]
    return [cell for cell in cells if cell["cell_type"] == "code"]


def run_cell(source, variables):
    """Execute `source`, and return the value of its last statement. `%pip` calls `variables["pip"]`."""
    *statements, last_statement = ast.parse(re.sub(r"%pip (.*)", r"pip(f'\1')", source)).body
    exec(compile(ast.Module(statements, []), "cell", "exec"), variables)
    execute = eval if isinstance(last_statement, ast.Expr) else exec
    return execute(ast.unparse(last_statement), variables)


def run_notebook(name, **parameters):
    """Return the notebook's final variables, and the HTML output of each cell that has some."""
    variables = {}
    html_outputs = []
    for cell in read_code_cells(name):
        value = run_cell("".join(cell["source"]), variables)
        if hasattr(value, "_repr_html_"):
            html_outputs.append(value._repr_html_())
        if "parameters" in cell["metadata"].get("tags", ()):
            assert parameters.keys() <= variables.keys()
            variables |= parameters
    return variables, html_outputs
