"""`poros inspect`: how one model lowers."""

from poros_py.cli import flags
from poros_py.cli.outputs import check_outputs
from poros_py.cli.terminal import import_torch, show, working, write_page


def inspect(
    model: flags.Model,
    inputs: flags.Inputs = None,
    precision: flags.LayersPrecision = flags.Precision.tf32,
    executor: flags.ExecutorOption = flags.Executor.auto,
    html: flags.Html = None,
    as_json: flags.Json = False,
) -> None:
    """Show a model's source ops, ATen ops and TensorRT layers."""
    with working(as_json):
        check_outputs([html], [model], inputs)
        import_torch()
        from poros_py import inspection
        from poros_py.cli.models import arguments_for, find_model

        named = find_model(model)
        args, kwargs = arguments_for([named], inputs)
        result = inspection.inspect(
            named.model, args, kwargs=kwargs, precision=precision.value, executor=executor.value
        )
        if html:
            write_page(html, result.to_html())
    if as_json or not html:
        show(result, as_json)
