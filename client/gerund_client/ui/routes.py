"""The page's files, its socket and its downloads."""

import io
from functools import partial
from urllib.parse import urlencode

import trio
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Mount, Route, WebSocketRoute
from starlette.staticfiles import StaticFiles

from gerund.errors import GerundError
from gerund.format.dump_folder import file_name_part
from gerund.format.tensor_file import suffix_for, write_tensor
from gerund.graph import Array
from gerund_client.cli.debug.differences import Difference
from gerund_client.cli.debug.html_report import render
from gerund_client.ui.history import Served
from gerund_client.ui.reports import step_of, zipped
from gerund_client.ui.tab import serve_tab
from gerund_client.ui.workbench import Workbench


def application(bench: Workbench, token: str) -> Starlette:
    routes = [
        WebSocketRoute("/socket", partial(serve_tab, bench)),
        Route("/tensor", partial(_tensor, bench)),
        Route("/report", partial(_report, bench)),
        Route("/comparison", partial(_comparison, bench)),
        Route("/plotly.js", _plotly),
        Mount("/", StaticFiles(packages=[("gerund_client.ui", "page")], html=True)),
    ]
    return Starlette(
        routes=[Mount(f"/{token}", routes=routes)], exception_handlers={GerundError: _failure}
    )


def _plotly(request: Request) -> Response:
    # Importing it takes long, and only a picked tensor needs it.
    from plotly.offline import get_plotlyjs

    return Response(get_plotlyjs(), media_type="text/javascript")


async def _tensor(bench: Workbench, request: Request) -> Response:
    asked = request.query_params
    if report := asked.get("report"):
        steps = [await trio.to_thread.run_sync(step_of, await bench.client.overflow_report(report))]
    else:
        kept = bench.history.steps(Served(asked.get("model", ""), asked.get("checksum", "")))
        steps = [step for step in kept if step.id == asked.get("step")]
    record = steps[0].tensors.get(asked.get("name", "")) if steps else None
    if record is None or record.array is None:
        raise HTTPException(404, "That tensor is no longer kept. Pause the page to keep a step.")
    suffix, content = await trio.to_thread.run_sync(_as_file, record.array)
    return _download(f"{file_name_part(record.tensor_name)}{suffix}", content)


def _as_file(array: Array) -> tuple[str, bytes]:
    write_tensor(file := io.BytesIO(), array, suffix := suffix_for(array))
    return suffix, file.getvalue()


async def _report(bench: Workbench, request: Request) -> Response:
    report = await bench.client.overflow_report(request.query_params.get("report", ""))
    content = await trio.to_thread.run_sync(zipped, report)
    return _download(f"{file_name_part(report.id)}.zip", content)


async def _comparison(bench: Workbench, request: Request) -> Response:
    def link(tensor: Difference) -> str:
        view = {"model": model, "op": tensor.op_name, "colour": "error"}
        return f"./#{urlencode(view, errors='replace')}"

    if (model := request.query_params.get("model", "")) not in bench.comparisons:
        raise HTTPException(404, "No comparison has been opened for that model.")
    return HTMLResponse(await trio.to_thread.run_sync(render, bench.comparisons[model][1], link))


def _download(name: str, content: bytes) -> Response:
    headers = {"content-disposition": f'attachment; filename="{name}"'}
    return Response(content, headers=headers, media_type="application/octet-stream")


def _failure(request: Request, error: Exception) -> Response:
    return PlainTextResponse(f"{error}\n", 502)
