"""The HTTP routes and their metrics."""

import json
import time
from collections.abc import Awaitable, Callable
from functools import partial
from html import escape
from typing import Any

import prometheus_client as prometheus
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from morec_jax.errors import InputError, MorecError
from morec_jax.online import messages
from morec_jax.online.batcher import Batcher, OverloadError
from morec_jax.online.engine import BATCH
from morec_jax.online.guard import OPEN_PATHS, Guard
from morec_jax.online.service import Service

WAITING_SLATES, WAITING_FEEDBACK, WAITING_CHANGES = 512, 256, 16
FEEDBACK_BATCH = 64
LATENCY_BUCKETS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.25, 1, 5)


def make_app(service: Service, token: str = "") -> FastAPI:
    app = FastAPI(title="morec", docs_url=None, redoc_url=None)
    slates = Batcher(service.recommend, 2 * BATCH, WAITING_SLATES)
    feedback = Batcher(service.record_feedback, FEEDBACK_BATCH, WAITING_FEEDBACK)
    changes = Batcher[Callable[[], None], None](lambda jobs: [jobs[0]()], 1, WAITING_CHANGES)
    registry = prometheus.CollectorRegistry()
    prometheus.ProcessCollector(registry=registry)
    served, explored = (
        prometheus.Counter(f"morec_{name}_items", f"Items {name}.", registry=registry)
        for name in ("served", "explored")
    )
    for name, meaning, read in (
        ("model_step", "Step of the model being served.", lambda: service.engine.step),
        ("catalog_items", "Items on offer.", lambda: len(service.engine.policy.offered)),
        ("feedback_events", "Distinct events recorded.", lambda: service.store.event_count),
        ("stream_offset", "Records of the stream read.", lambda: service.store.index.offset),
    ):
        prometheus.Gauge(f"morec_{name}", meaning, registry=registry).set_function(read)

    @app.post("/recommend", response_model=messages.SlateResponse)
    async def recommend(request: messages.SlateRequest) -> Response:
        """A slate for one user. Send its `request_id` back with the feedback."""
        slate = await slates.submit(request)
        served.inc(len(slate["items"]))
        explored.inc(sum(item["explored"] for item in slate["items"]))
        return JSONResponse(slate)

    @app.post("/feedback")
    async def record_feedback(request: messages.Feedback) -> dict[str, int]:
        """A row for each item shown. It answers once they are stored and in the user's state."""
        return {"accepted": await feedback.submit(request.events)}

    def get_status() -> dict[str, Any]:
        engine, error = service.engine, service.write_error
        return {
            "status": "write_failed" if error else "ok",
            "model": service.run.config.model,
            "model_step": engine.step,
            "items": len(engine.policy.offered),
        }

    @app.get("/health")
    async def health(response: Response) -> dict[str, Any]:
        """The model being served. The status code is 503 while the store cannot be written."""
        status = get_status()
        response.status_code = 200 if status["status"] == "ok" else 503
        return status

    async def change(method: Callable[..., None], *arguments: Any) -> dict[str, Any]:
        await changes.submit(partial(method, *arguments))
        return get_status()

    @app.post("/items")
    async def add_items(request: messages.Items) -> dict[str, Any]:
        """Offers new items, or retired ones again, and updates the features of known ones."""
        return await change(service.add_items, request.items)

    @app.post("/items/retire")
    async def retire_items(request: messages.Retirement) -> dict[str, Any]:
        """Stops recommending items."""
        return await change(service.retire_items, request.item_ids)

    @app.post("/users")
    async def set_profiles(request: messages.Users) -> dict[str, Any]:
        """Sets the features of new or known users."""
        return await change(service.set_profiles, request.users)

    @app.post("/rollback")
    async def roll_back() -> dict[str, Any]:
        """Withdraws the fine-tuned model that is being served, and serves the one before it."""
        return await change(service.roll_back)

    @app.get("/metrics")
    def metrics() -> Response:
        """In Prometheus' text format."""
        text = prometheus.generate_latest(registry)
        return Response(text, media_type=prometheus.CONTENT_TYPE_LATEST)

    schema = app.openapi()
    app.openapi = lambda: schema  # type: ignore[method-assign]
    if token:
        schema["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        for path in schema["paths"].keys() - {*OPEN_PATHS}:
            for operation in schema["paths"][path].values():
                operation["security"] = [{"token": []}]

    @app.get("/docs", include_in_schema=False)
    def get_docs() -> Response:
        return HTMLResponse(_render_docs(schema))

    for kind, status in ((InputError, 422), (OverloadError, 429), (MorecError, 503)):
        app.add_exception_handler(kind, _answer_with(status, str))
    app.add_exception_handler(RequestValidationError, _answer_with(422, _first_problems))
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=messages.MAX_BODY_BYTES)
    app.add_middleware(Guard, token=token)
    app.add_middleware(_Timer, registry=registry)
    return app


def _render_docs(schema: dict[str, Any]) -> str:
    """The routes and their bodies. FastAPI's own page loads its scripts from another host."""
    sections = {
        f"{method.upper()} {path}": operation
        for path, operations in schema["paths"].items()
        for method, operation in operations.items()
    }
    body = "".join(
        f"<details><summary><b>{escape(title)}</b> {escape(entry.get('description', ''))}</summary>"
        f"<pre>{escape(json.dumps(entry, indent=2))}</pre></details>"
        for title, entry in (sections | schema["components"]["schemas"]).items()
    )
    return f'<!doctype html><title>morec</title><p><a href="openapi.json">OpenAPI</a></p>{body}'


def _answer_with(
    status: int, describe: Callable[[Any], str]
) -> Callable[[Request, Exception], Awaitable[Response]]:
    async def answer(_: Request, error: Exception) -> Response:
        detail = describe(error).encode(errors="replace").decode()
        return JSONResponse(
            {"detail": detail}, status, {"Retry-After": "1"} if status > 422 else {}
        )

    return answer


def _first_problems(error: RequestValidationError) -> str:
    """Where and why, without the input, which may be huge or not be valid JSON."""
    return "; ".join(
        f"{'.'.join(map(str, problem['loc'][1:] or problem['loc']))[:200]}: {problem['msg']}"
        for problem in error.errors()[:3]
    )


class _Timer:
    def __init__(self, app: ASGIApp, registry: prometheus.CollectorRegistry) -> None:
        self._app = app
        self._seconds = prometheus.Histogram(
            "morec_request_seconds",
            "Time to answer a request.",
            ("route", "status"),
            registry=registry,
            buckets=LATENCY_BUCKETS,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start = time.perf_counter()

        async def timed(message: Message) -> None:
            if message["type"] == "http.response.start":
                route = getattr(scope.get("route"), "path", "other")  # a bounded set of labels
                self._seconds.labels(route, message["status"]).observe(time.perf_counter() - start)
            await send(message)

        await self._app(scope, receive, timed)
