"""Runs a harness against a scripted model, in a network namespace that has loopback alone.

Usage, inside the namespace: mock_model.py PLAN TRANSCRIPT COMMAND...

PLAN is a JSON list of [end of a tool's name, arguments]. The model makes those calls in turn.
TRANSCRIPT gets the tools that it was last offered, and what it was told of each call.
"""

import fcntl
import json
import socket
import struct
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

PORT = 8080
SIOCSIFFLAGS, IFF_UP = 0x8914, 1


class Anthropic:
    @staticmethod
    def tools(request):
        return [tool["name"] for tool in request.get("tools", [])]

    @staticmethod
    def results(request):
        contents = [m["content"] for m in request["messages"] if isinstance(m["content"], list)]
        return [b["content"] for blocks in contents for b in blocks if b["type"] == "tool_result"]

    @staticmethod
    def events(turn, tool, arguments):
        usage = {"input_tokens": 1, "output_tokens": 1}
        message = {"id": f"msg_{turn}", "role": "assistant", "model": "mock", "usage": usage}
        block = {"type": "text", "text": ""}
        delta = {"type": "text_delta", "text": "Done."}
        if tool:
            block = {"type": "tool_use", "id": f"toolu_{turn}", "name": tool, "input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(arguments)}
        reason = "tool_use" if tool else "end_turn"
        return [
            {"type": "message_start", "message": {"type": "message", "content": [], **message}},
            {"type": "content_block_start", "index": 0, "content_block": block},
            {"type": "content_block_delta", "index": 0, "delta": delta},
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage},
            {"type": "message_stop"},
        ]


class OpenAI:
    """A server's tools come in a namespace. Here that is written as `namespace.tool`."""

    @staticmethod
    def tools(request):
        spaces = [tool for tool in request.get("tools", []) if tool["type"] == "namespace"]
        return [f"{space['name']}.{tool['name']}" for space in spaces for tool in space["tools"]]

    @staticmethod
    def results(request):
        return [i["output"] for i in request["input"] if i.get("type") == "function_call_output"]

    @staticmethod
    def events(turn, tool, arguments):
        text = {"type": "output_text", "text": "Done."}
        item = {"type": "message", "role": "assistant", "content": [text]}
        if tool:
            namespace, _, name = tool.partition(".")
            item = {"type": "function_call", "call_id": f"call_{turn}", "namespace": namespace}
            item |= {"name": name, "arguments": json.dumps(arguments)}
        return [
            {"type": "response.output_item.done", "item": item},
            {"type": "response.completed", "response": {"id": f"resp_{turn}"}},
        ]


class Gemini:
    @staticmethod
    def tools(request):
        groups = request.get("tools", [])
        return [tool["name"] for group in groups for tool in group.get("functionDeclarations", [])]

    @staticmethod
    def results(request):
        parts = [part for content in request["contents"] for part in content["parts"]]
        return [
            part["functionResponse"]["response"] for part in parts if "functionResponse" in part
        ]

    @staticmethod
    def events(turn, tool, arguments):
        part = {"functionCall": {"name": tool, "args": arguments}} if tool else {"text": "Done."}
        content = {"role": "model", "parts": [part]}
        return [{"candidates": [{"content": content, "finishReason": "STOP"}]}]


APIS = {"/messages": Anthropic, "/responses": OpenAI, ":streamGenerateContent": Gemini}


class Model(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        route = self.path.partition("?")[0]
        api = next((api for ending, api in APIS.items() if route.endswith(ending)), None)
        if api is None:
            self.send_error(404)
            return
        request = json.loads(body)
        tools, results = api.tools(request), api.results(request)
        tool = arguments = None
        # A request without tools is a harness's errand, such as naming the conversation.
        if request.get("tools"):
            self.server.transcript.write_text(json.dumps({"tools": tools, "results": results}))
            if len(results) < len(self.server.plan):
                ending, arguments = self.server.plan[len(results)]
                tool = next((name for name in tools if name.endswith(ending)), None)
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for event in api.events(len(results), tool, arguments):
            name = f"event: {event['type']}\n" if "type" in event else ""
            self.wfile.write(f"{name}data: {json.dumps(event)}\n\n".encode())


def main(plan, transcript, *command):
    with socket.socket() as probe:
        fcntl.ioctl(probe, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    server = ThreadingHTTPServer(("127.0.0.1", PORT), Model)
    server.plan, server.transcript = json.loads(plan), Path(transcript)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return subprocess.run(command, stdin=subprocess.DEVNULL).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
