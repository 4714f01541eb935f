"""Maester's own chat template. It writes calls and reasoning in the tags that servers parse."""

import json
import re

from maester.config.tuning import SftSettings
from maester.data.tokenizer import Tokenizer
from maester.errors import UserError

_TEMPLATE = r"""
{%- set bos, start, end = TOKENS -%}
{%- set has_system = messages[0]['role'] == 'system' -%}
{%- macro listed() -%}
    {{- '<tools>\n' -}}
    {%- for tool in tools -%}{{- (tool | tojson) + '\n' -}}{%- endfor -%}
    {{- '</tools>' -}}
{%- endmacro -%}
{{- bos -}}
{%- if tools and not has_system -%}{{- start + 'system\n' + listed() + end -}}{%- endif -%}
{%- for message in messages -%}
    {{- start + message['role'] + '\n' -}}
    {%- if message['reasoning_content'] -%}
        {{- '<think>\n' + message['reasoning_content'] + '\n</think>\n\n' -}}
    {%- endif -%}
    {%- if message['content'] -%}{{- '' + message['content'] -}}{%- endif -%}
    {%- if tools and has_system and loop.first -%}{{- '\n\n' + listed() -}}{%- endif -%}
    {%- for call in message['tool_calls'] or [] -%}
        {%- if message['content'] or not loop.first -%}{{- '\n' -}}{%- endif -%}
        {%- set own = {'name': call['function']['name'], 'arguments': call['function']['arguments']} -%}
        {{- '<tool_call>\n' + (own | tojson) + '\n</tool_call>' -}}
    {%- endfor -%}
    {{- end -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- start + 'assistant\n' -}}{%- endif -%}
""".strip()  # noqa: E501


def chatml(tokenizer: Tokenizer, settings: SftSettings) -> str:
    """Returns the Jinja text of the template, with that tokenizer's tokens."""
    return _TEMPLATE.replace("TOKENS", ", ".join(chatml_tokens(tokenizer, settings)))


def is_first_chatml(template: str, tokenizer: Tokenizer, settings: SftSettings) -> bool:
    """Tells whether that is `chatml` with the same tokens, as a packed file of version 1 has it."""
    bos, start, end = chatml_tokens(tokenizer, settings)
    parts = f"{{{{ {bos} }}}}", f"{start} + message['role']", f"message['content'] + {end}"
    return all(part in template for part in parts)


def chatml_tokens(tokenizer: Tokenizer, settings: SftSettings) -> list[str]:
    """Returns what opens a conversation, opens a turn and closes one, as Jinja strings."""
    added = [token.content for token in tokenizer.backend.get_added_tokens_decoder().values()]
    for key in ("im_start_token", "im_end_token"):
        if (token := getattr(settings, key)) not in added:
            likely = sorted(added, key=lambda name: not re.search("start|end|turn|eo", name))
            raise UserError(
                f"sft.{key} is {token!r}, which the tokenizer lacks. Set it to one of its own "
                f'({", ".join(likely[:12])}), or set sft.template = "tokenizer".'
            )
    start, end = settings.im_start_token, settings.im_end_token
    if start == end:
        raise UserError("sft.im_start_token and sft.im_end_token must differ.")
    bos = "" if tokenizer.bos is None else tokenizer.backend.id_to_token(tokenizer.bos)
    if bos == start:
        bos = ""
    return [json.dumps(text, ensure_ascii=False) for text in (bos, start, f"{end}\n")]
