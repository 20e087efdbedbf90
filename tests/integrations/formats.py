"""Each provider's stream, for the same replies: 11 tokens in and 5 out, from "model-v2"."""

import importlib
import json

import pytest


class Format:
    def model(self, name="model", **arguments):
        pytest.importorskip(self.sdk, reason=f"needs the extra: pip install '.[{self.name}]'")
        module = importlib.import_module(f"trio_ambient.integrations.{self.name}")
        return getattr(module, f"{type(self).__name__}Model")(name, **arguments)


class OpenAI(Format):
    name = sdk = "openai"
    key_variable = "OPENAI_API_KEY"

    def chunk(self, delta, finish=None):
        choice = {"index": 0, "delta": delta, "finish_reason": finish}
        return {
            "id": "1",
            "object": "chat.completion.chunk",
            "model": "model-v2",
            "choices": [choice],
        }

    def text(self, *pieces):
        return [self.chunk({"role": "assistant"}), *(self.chunk({"content": p}) for p in pieces)]

    def calls(self, *calls):
        """Each call is an id, a name and the pieces of its arguments. The pieces interleave."""
        deltas = [
            {"index": index, "id": id, "type": "function", "function": {"name": name}}
            for index, (id, name, _) in enumerate(calls)
        ]
        pieces = [(n, i, p) for i, (_, _, pieces) in enumerate(calls) for n, p in enumerate(pieces)]
        deltas += [{"index": i, "function": {"arguments": p}} for _, i, p in sorted(pieces)]
        return [self.chunk({"tool_calls": [delta]}) for delta in deltas]

    def end(self, reason="STOP"):
        finish = {"STOP": "stop", "MAX_TOKENS": "length", "SAFETY": "content_filter"}
        finish = finish.get(reason, reason)
        usage = {"prompt_tokens": 11, "completion_tokens": 5, "total_tokens": 16}
        return [self.chunk({}, finish), {**self.chunk({}), "choices": [], "usage": usage}, "[DONE]"]

    def error(self):
        return [{"error": {"message": "overloaded", "type": "server_error"}}]


class Anthropic(Format):
    name = sdk = "anthropic"
    key_variable = "ANTHROPIC_API_KEY"

    def start(self):
        usage = {"input_tokens": 8, "cache_read_input_tokens": 3, "output_tokens": 1}
        message = {
            "id": "1",
            "role": "assistant",
            "model": "model-v2",
            "content": [],
            "usage": usage,
        }
        return [{"type": "message_start", "message": message}, {"type": "ping"}]

    def block(self, index, start, *deltas):
        return [
            {"type": "content_block_start", "index": index, "content_block": start},
            *({"type": "content_block_delta", "index": index, "delta": d} for d in deltas),
            {"type": "content_block_stop", "index": index},
        ]

    def text(self, *pieces):
        deltas = [{"type": "text_delta", "text": piece} for piece in pieces]
        return self.start() + self.block(0, {"type": "text", "text": ""}, *deltas)

    def calls(self, *calls):
        events = self.start()
        for index, (id, name, pieces) in enumerate(calls, 10):
            deltas = [{"type": "input_json_delta", "partial_json": p} for p in ["", *pieces]]
            start = {"type": "tool_use", "id": id, "name": name, "input": {}}
            events += self.block(index, start, *deltas)
        return events

    def end(self, reason="STOP"):
        stop = {"STOP": "end_turn", "MAX_TOKENS": "max_tokens", "SAFETY": "refusal"}
        stop = stop.get(reason, reason)
        delta = {"delta": {"stop_reason": stop}, "usage": {"output_tokens": 5}}
        return [{"type": "message_delta", **delta}, {"type": "message_stop"}]

    def error(self):
        return [{"type": "error", "error": {"type": "overloaded_error", "message": "overloaded"}}]


class Gemini(Format):
    name, sdk = "gemini", "google.genai"
    key_variable = "GEMINI_API_KEY"

    def chunk(self, *parts, **candidate):
        content = {"role": "model", "parts": parts}
        return {"candidates": [{"content": content, **candidate}], "modelVersion": "model-v2"}

    def text(self, *pieces):
        return [self.chunk({"text": piece}) for piece in pieces]

    def calls(self, *calls):
        """This API sends each call whole, so only the transport splits its arguments."""
        return [
            self.chunk(
                {
                    "functionCall": {
                        "id": id,
                        "name": name,
                        "args": json.loads("".join(pieces) or "{}"),
                    }
                }
            )
            for id, name, pieces in calls
        ]

    def end(self, reason="STOP"):
        usage = {"promptTokenCount": 11, "candidatesTokenCount": 5, "totalTokenCount": 16}
        return [{**self.chunk({"text": ""}, finishReason=reason), "usageMetadata": usage}]

    def error(self):
        return [{"error": {"code": 503, "message": "overloaded", "status": "UNAVAILABLE"}}]


class Responses(Format):
    name, sdk = "responses", "openai"
    key_variable = "OPENAI_API_KEY"

    def model(self, name="model", **arguments):
        return OPENAI.model(name, api="responses", **arguments)

    def item(self, **item):
        return [{"type": "response.output_item.done", "item": item}]

    def text(self, *pieces, **fields):
        deltas = [{"type": "response.output_text.delta", "delta": piece} for piece in pieces]
        content = [{"type": "output_text", "text": "".join(pieces), "annotations": []}]
        message = {"id": "msg_1", "role": "assistant", "status": "completed", "content": content}
        return [
            {"type": "response.created"},
            *deltas,
            *self.item(type="message", **message, **fields),
        ]

    def calls(self, *calls):
        events = []
        for id, name, pieces in calls:
            events += [
                {"type": "response.function_call_arguments.delta", "delta": p} for p in pieces
            ]
            call = {"id": f"fc_{id}", "call_id": id, "name": name, "arguments": "".join(pieces)}
            events += self.item(type="function_call", **call)
        return events

    def end(self, reason="STOP", **fields):
        why = {"MAX_TOKENS": "max_output_tokens", "SAFETY": "content_filter"}.get(reason, reason)
        status = "completed" if reason == "STOP" else "incomplete"
        response = {
            "status": status,
            "model": "model-v2",
            "incomplete_details": None if reason == "STOP" else {"reason": why},
            "usage": {"input_tokens": 11, "output_tokens": 5, "total_tokens": 16},
        }
        return [{"type": f"response.{status}", "response": response | fields}]

    def error(self):
        error = {"code": "server_error", "message": "overloaded"}
        return [{"type": "response.failed", "response": {"status": "failed", "error": error}}]


OPENAI, RESPONSES, ANTHROPIC, GEMINI = OpenAI(), Responses(), Anthropic(), Gemini()
APIS = [OPENAI, RESPONSES, ANTHROPIC, GEMINI]
