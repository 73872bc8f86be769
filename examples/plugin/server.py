"""A plugin that maps, filters, places and acts. Run it as `python server.py [ADDRESS]`."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc

# gRPC compiles the contract on start-up, and looks for it along Python's path.
sys.path.append(str(Path(__file__).resolve().parents[2] / "proto"))
messages, services = grpc.protos_and_services("opgate/v1/plugin.proto")


def decide(event: dict[str, Any], *, dry_run: bool) -> dict[str, Any]:
    """Give the fields of one event's PluginResult."""
    customer = event["document"]
    if customer is None:
        if event["op"] == "delete" and not dry_run:
            print(f"customer {event['key']['_id']} has left", flush=True)
        return {}
    if customer.get("internal"):
        return {"drop": True}
    name, at, domain = str(customer.get("email")).rpartition("@")
    if not at:
        return {"error": "the customer has no email address"}
    customer["email"] = f"{name[:1]}***@{domain}"
    return {"document_json": json.dumps(customer), "location": {"routing": domain}}


class Plugin:
    """Serves opgate.v1.Plugin."""

    def Process(self, request: Any, _context: object) -> object:  # noqa: ANN401 (its class is made at run time)
        """Answer with one result for each event, in order."""
        events = (json.loads(event.json) for event in request.events)
        return messages.ProcessResponse(results=[decide(event, dry_run=request.dry_run) for event in events])


def main() -> None:
    """Serve until the process is ended."""
    address = sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:50051"
    server = grpc.server(ThreadPoolExecutor(4), options=[("grpc.max_receive_message_length", 128 << 20)])
    services.add_PluginServicer_to_server(Plugin(), server)
    server.add_insecure_port(address)
    server.start()
    print(f"listening on {address}", flush=True)
    server.wait_for_termination()


if __name__ == "__main__":
    main()
