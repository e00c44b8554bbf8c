"""Runs a mini-swe-agent agent as a turnhost worker."""

from __future__ import annotations

import os

# Its banner would go into the pipe to the host, and LiteLLM would fetch a price list. A program that imports
# either before this module needs these in its manifest's `env`.
os.environ.setdefault("MSWEA_SILENT_STARTUP", "1")
os.environ.setdefault("LITELLM_LOCAL_MODEL_COST_MAP", "True")

import dataclasses
import json
import platform
import re
from types import SimpleNamespace
from typing import Any, NoReturn

from minisweagent.agents.default import DefaultAgent
from minisweagent.exceptions import FormatError, Submitted
from minisweagent.models.utils import actions_text, actions_toolcall
from minisweagent.models.utils.openai_multimodal import expand_multimodal_content
from pydantic import BaseModel

from . import Assistant, Image, Message, Reply, Settings, ToolResult, User, _chat, connect
from ._messages import Json

__all__ = ["Environment", "Model", "ModelConfig", "run"]

_SUBMISSION_MARK = "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
_EXIT_NOTE = re.compile(r"^\[Exit code (-?\d+)\.\]$\n?", re.MULTILINE)
_CUT_NOTE = re.compile(r"^\[The output is \d+ bytes, so its middle is left out\.", re.MULTILINE)
_EARLIER_RESULT_CHARS_MAX = 2000
_NO_OUTPUT = "[No output.]"


def run(agent: DefaultAgent, **variables: Any) -> NoReturn:
    """Takes the place of `agent.run(task, **variables)`, and ends the process.

    The agent's model is replaced by a `Model` with the same templates, and its environment by the run's
    sandbox. The answer is the submission, or else the model's last words.
    """
    host = connect()
    model = agent.model if isinstance(agent.model, Model) else Model(**agent.model.config.model_dump())
    agent.model = model
    if not isinstance(agent.env, Environment):
        agent.env = Environment()
    conversation: list[Message] = []

    def loop(messages: list[Message]) -> object:
        conversation.extend(messages)
        model.images = tuple(image for it in conversation if isinstance(it, User) for image in it.images)
        ending = agent.run(_task(conversation), **variables)
        if ending.get("exit_status") != "Submitted":
            raise RuntimeError(f"the agent stopped with {ending.get('exit_status')}")
        said = [message.get("content") for message in agent.messages if message.get("role") == "assistant"]
        answer = ending["submission"].strip() or "".join(filter(None, said[-1:]))
        conversation.append(Assistant(answer))
        return answer

    host.serve(loop)


def _task(conversation: list[Message]) -> str:
    """The agent takes one text and no history, so what was said before comes first in that text."""
    answers = (index for index, it in enumerate(conversation) if isinstance(it, Assistant) and not it.calls)
    answered = max(answers, default=-1) + 1
    task = "\n\n".join(it.text for it in conversation[answered:] if isinstance(it, User))
    said: list[Message] = [
        it
        for it in conversation[:answered]
        if isinstance(it, User) or isinstance(it, Assistant) and not it.calls
    ]
    # After a fork or a cancel, the files show work that no answer tells of.
    said += [it for it in conversation[answered:] if not isinstance(it, User)]
    earlier = "".join(map(_line, said))
    return f"<earlier_conversation>\n{earlier}</earlier_conversation>\n\n{task}" if earlier else task


def _line(message: Message) -> str:
    if isinstance(message, ToolResult):
        return f"Its result ends: {message.text[-_EARLIER_RESULT_CHARS_MAX:]}\n"
    if isinstance(message, Assistant) and message.calls:
        return "".join(f"You ran {it.tool}: {json.dumps(it.arguments)}\n" for it in message.calls)
    return f"{'User' if isinstance(message, User) else 'You'}: {message.text}\n"


class ModelConfig(BaseModel):
    """The keys that mini-swe-agent's own models have, as far as they apply."""

    model_name: str | None = None
    model_kwargs: dict[str, Any] = {}
    action_regex: str | None = None
    """Finds the command in the model's text. Without it, the model calls the tool `bash`."""
    format_error_template: str = "{{ error }}"
    observation_template: str = (
        "<returncode>{{ output.returncode }}</returncode>\n<output>\n{{ output.output }}</output>"
    )
    multimodal_regex: str = ""


class Model:
    """The host's model. A program that uses it in place of LiteLLM's is spared that import."""

    def __init__(self, **config: Any) -> None:
        self.config = ModelConfig(**config)
        self.images: tuple[Image, ...] = ()
        """The user's. They go with the task, which the agent takes only as text."""

    def query(self, messages: list[Json], **named: Any) -> Json:
        system, conversation = _chat.read_messages(messages)
        if isinstance(task := conversation[0], User):
            conversation[0] = dataclasses.replace(task, images=task.images + self.images)
        given = self.config.model_kwargs | named
        choice = given.get("tool_choice")
        reply = connect().generate(
            conversation,
            system=system,
            tools=[] if self.config.action_regex else [_chat.read_tool(actions_toolcall.BASH_TOOL)],
            settings=Settings(
                # It has only one tool to name.
                tool_choice="required" if isinstance(choice, dict) else choice,
                parallel_tool_calls=given.get("parallel_tool_calls"),
                temperature=given.get("temperature"),
                top_p=given.get("top_p"),
                stop=[stop] if isinstance(stop := given.get("stop"), str) else stop,
                max_output_tokens=given.get("max_tokens"),
            ),
            model=self.config.model_name,
            main=True,
        )
        cost = (reply.usage.cost_microusd or 0) / 1e6
        try:
            return {**_chat.write_message(reply), "extra": {"actions": self._actions(reply), "cost": cost}}
        except FormatError as error:
            error.messages[0]["extra"]["cost"] = cost
            raise

    def _actions(self, reply: Reply) -> list[Json]:
        wording: Json = {
            "format_error_template": self.config.format_error_template,
            "template_kwargs": {"finish_reason": _chat.finish_reason(reply)},
        }
        if self.config.action_regex:
            return actions_text.parse_regex_actions(
                reply.text, action_regex=self.config.action_regex, **wording
            )
        calls = [
            SimpleNamespace(
                id=it.id, function=SimpleNamespace(name=it.tool, arguments=json.dumps(it.arguments))
            )
            for it in reply.calls
        ]
        return actions_toolcall.parse_toolcall_actions(calls, **wording)

    def format_message(self, **message: Any) -> Json:
        expanded: Json = expand_multimodal_content(message, pattern=self.config.multimodal_regex)
        return expanded

    def format_observation_messages(
        self, message: Json, outputs: list[Json], template_vars: Json | None = None
    ) -> list[Json]:
        # An action with no call's id gets a user's message, so this serves both kinds.
        return actions_toolcall.format_toolcall_observation_messages(
            actions=message.get("extra", {}).get("actions", []),
            outputs=outputs,
            observation_template=self.config.observation_template,
            template_vars=template_vars,
            multimodal_regex=self.config.multimodal_regex,
        )

    def get_template_vars(self, **_: Any) -> Json:
        return self.config.model_dump()

    def serialize(self) -> Json:
        return {"info": {"config": {"model": self.config.model_dump(mode="json"), "model_type": "turnhost"}}}


class Environment:
    """The run's sandbox. Each command is a call to the host's `shell`, under rules and approvals."""

    config = None

    def execute(self, action: Json, cwd: str = "") -> Json:
        result = connect().call("shell", {"command": action.get("command", "")})
        output, code = "" if result.text == _NO_OUTPUT else result.text, 0
        if result.failed:
            # With no such note, the command was denied or did not finish, and the text says which.
            code = -1
            for note in list(_EXIT_NOTE.finditer(output))[-1:]:
                output, code = output[: note.start()] + output[note.end() :], int(note[1])
        first, _, submission = output.lstrip().partition("\n")
        if code == 0 and first.strip() == _SUBMISSION_MARK:
            if _CUT_NOTE.search(submission):
                raise RuntimeError(
                    "the submission is over the 32 KiB of a command's output; have it write a file"
                )
            extra = {"exit_status": "Submitted", "submission": submission}
            raise Submitted({"role": "exit", "content": submission, "extra": extra})
        return {"output": output, "returncode": code, "exception_info": ""}

    def get_template_vars(self, **named: Any) -> Json:
        return {**platform.uname()._asdict(), **os.environ, "cwd": "", **named}

    def serialize(self) -> Json:
        return {"info": {"config": {"environment_type": "turnhost"}}}
