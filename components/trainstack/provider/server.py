"""Serves the handlers to Pulumi's engine over gRPC.

The protocol is served directly, because the SDK's provider classes add a traceback to every error.
"""

import functools
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from trainstack import protocol, targets
from trainstack.common.errors import TrainstackError, format_path
from trainstack.common.formats import STATE_FORMAT, refuse_newer

pb, pb_grpc, plugin_pb, engine_pb, engine_grpc = protocol.load(
    "provider_pb2", "provider_pb2_grpc", "plugin_pb2", "engine_pb2", "engine_pb2_grpc"
)

import grpc  # noqa: E402 - after `protocol` has configured it
from google.protobuf.empty_pb2 import Empty  # noqa: E402

from trainstack.provider.handler import Call, Handler, Level  # noqa: E402
from trainstack.provider.ledger import LedgerHandler  # noqa: E402
from trainstack.provider.wait import GateHandler, HoldHandler, WaitHandler  # noqa: E402
from trainstack.provider.wire import Properties, decode, encode  # noqa: E402

_LIMITS = [("grpc.max_receive_message_length", 400 * 2**20), ("grpc.max_send_message_length", 400 * 2**20)]
_SHARED = {"Ledger": LedgerHandler(), "Wait": WaitHandler(), "Gate": GateHandler(), "Hold": HoldHandler()}


def _handler(urn: str) -> Handler:
    token = urn.split("::")[2].rpartition("$")[2]
    _, module, name = token.split(":")
    handlers: dict[str, Handler] = _SHARED if module == "index" else {}
    if module in targets.TARGETS:
        handlers = targets.load(module, "handlers").HANDLERS
    if name not in handlers:
        raise TrainstackError(f"This release of trainstack has no {token}. Upgrade trainstack.")
    return handlers[name]


def _stored(struct: Any) -> Properties:
    properties: Properties = decode(struct)
    refuse_newer(properties, STATE_FORMAT, "This resource")
    return properties


def _operation(method: Callable[["Provider", Handler, Call, Any], Any]) -> Callable[["Provider", Any, Any], Any]:
    @functools.wraps(method)
    def serve(provider: "Provider", request: Any, context: Any) -> Any:
        try:
            call = Call(functools.partial(provider.log, request.urn), provider.cancelled)
            return method(provider, _handler(request.urn), call, request)
        except (TrainstackError, OSError) as error:
            message = str(error)
        except Exception:
            message = f"This is a bug in trainstack:\n{traceback.format_exc()}"
        # gRPC drops a status of more than 8 KB, and every byte outside ASCII takes three.
        return context.abort(grpc.StatusCode.UNKNOWN, message.encode(errors="replace")[:2500].decode(errors="ignore"))

    return serve


class Provider(pb_grpc.ResourceProviderServicer):  # type: ignore[name-defined, misc]
    def __init__(self, engine_address: str) -> None:
        self.cancelled = threading.Event()
        self._engine = engine_grpc.EngineStub(grpc.insecure_channel(engine_address, [("grpc.enable_http_proxy", 0)]))

    def log(self, urn: str, level: Level, message: str) -> None:
        severity = engine_pb.WARNING if level == "warning" else engine_pb.INFO
        request = engine_pb.LogRequest(severity=severity, message=message, urn=urn, ephemeral=level == "progress")
        self._engine.Log(request)

    def GetPluginInfo(self, request: Any, context: Any) -> Any:
        return plugin_pb.PluginInfo()

    def CheckConfig(self, request: Any, context: Any) -> Any:
        return pb.CheckResponse(inputs=request.news)

    def DiffConfig(self, request: Any, context: Any) -> Any:
        return pb.DiffResponse(changes=pb.DiffResponse.DIFF_NONE)

    def Configure(self, request: Any, context: Any) -> Any:
        return pb.ConfigureResponse(acceptSecrets=True, supportsPreview=True)

    def Cancel(self, request: Any, context: Any) -> Empty:
        self.cancelled.set()
        return Empty()

    @_operation
    def Check(self, handler: Handler, call: Call, request: Any) -> Any:
        return pb.CheckResponse(inputs=encode(handler.check(call, _stored(request.olds), decode(request.news))))

    @_operation
    def Diff(self, handler: Handler, call: Call, request: Any) -> Any:
        diff = handler.diff(call, decode(request.olds), _stored(request.old_inputs), decode(request.news))
        suffix = "_REPLACE" if diff.replace else ""
        detailed = {
            format_path(change.path): pb.PropertyDiff(kind=change.kind + suffix, inputDiff=True)
            for change in diff.changes
        }
        keys = sorted({change.path[0] for change in diff.changes})
        return pb.DiffResponse(
            changes=pb.DiffResponse.DIFF_SOME if keys else pb.DiffResponse.DIFF_NONE,
            diffs=keys,
            replaces=keys if diff.replace else [],
            detailedDiff=detailed,
            hasDetailedDiff=True,
        )

    @_operation
    def Create(self, handler: Handler, call: Call, request: Any) -> Any:
        news = decode(request.properties)
        if request.preview:
            return pb.CreateResponse(properties=encode(handler.preview(call, {}, {}, news)))
        return pb.CreateResponse(id=handler.identify(news), properties=encode(handler.apply(call, {}, {}, news)))

    @_operation
    def Update(self, handler: Handler, call: Call, request: Any) -> Any:
        state, olds, news = decode(request.olds), _stored(request.old_inputs), decode(request.news)
        outputs = (handler.preview if request.preview else handler.apply)(call, state, olds, news)
        return pb.UpdateResponse(properties=encode(outputs))

    @_operation
    def Read(self, handler: Handler, call: Call, request: Any) -> Any:
        olds = _stored(request.inputs)
        if not olds:
            raise TrainstackError("There is nothing to import: declare the run, and `pulumi up` adopts its job.")
        found = handler.read(call, decode(request.properties), olds)
        if found is None:
            return pb.ReadResponse()
        return pb.ReadResponse(id=request.id, properties=encode(found[0]), inputs=encode(found[1]))

    @_operation
    def Delete(self, handler: Handler, call: Call, request: Any) -> Empty:
        handler.delete(call, decode(request.properties), _stored(request.old_inputs))
        return Empty()


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[-1].startswith("-"):
        sys.exit("This is a plugin that Pulumi starts. You may be looking for `trainstack`.")
    engine, provider = os.getppid(), Provider(sys.argv[-1])
    server = grpc.server(ThreadPoolExecutor(max_workers=10_000), options=_LIMITS)
    pb_grpc.add_ResourceProviderServicer_to_server(provider, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    signal.signal(signal.SIGINT, lambda *_: provider.cancelled.set())
    print(port, flush=True)
    # An engine that is killed cannot end its plugins. Every operation may be cut short at any point.
    while os.getppid() == engine:
        time.sleep(0.2)
    os._exit(1)
