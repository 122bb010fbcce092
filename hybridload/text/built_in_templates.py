"""Chat templates for releases that have none: they write their prompts with Python code, which is never run."""

from hybridload.text.tokenizer import Tokenizer

# The format is XTML: XML in which tokens take the place of the angle brackets.
_KIMI_K3 = r"""
{%- macro attribute(key, value) %} {{ key }}="{{ value | string | replace('&', '&amp;') | replace('"', '&quot;') }}"
{%- endmacro %}
{%- macro element(name, attributes, body) -%}
    <|open|>{{ name }}{{ attributes }}<|sep|>{{ body }}<|close|>{{ name }}<|sep|>
{%- endmacro %}
{%- macro turn(role, attributes, body) -%}
    {{ element('message', attribute('role', role) ~ attributes, body) }}<|end_of_msg|>
{%- endmacro %}

{%- macro sorted_json(value) %}
    {%- if value is mapping %}
        {{- '{' }}
        {%- for key, member in value | dictsort(true) %}
            {{- ('' if loop.first else ',') ~ key | tojson ~ ':' ~ sorted_json(member) }}
        {%- endfor %}
        {{- '}' }}
    {%- elif value is sequence and value is not string -%}
        [{% for item in value %}{{ ('' if loop.first else ',') ~ sorted_json(item) }}{% endfor %}]
    {%- else %}
        {{- value | tojson }}
    {%- endif %}
{%- endmacro %}

{%- macro arguments(values) %}
    {%- for key, value in values.items() %}
        {%- set kind = 'string' if value is string else 'boolean' if value is boolean else 'null' if value is none
            else 'number' if value is number else 'object' if value is mapping else 'array' %}
        {%- set text = value if value is string else value | tojson %}
        {{- element('argument', attribute('key', key) ~ attribute('type', kind), text) }}
    {%- endfor %}
{%- endmacro %}

{%- macro calls(listed) %}
    {%- for call in listed %}
        {%- set attributes = attribute('tool', call.function.name) ~ attribute('index', loop.index) %}
        {{- element('call', attributes, arguments(call.function.arguments)) }}
    {%- endfor %}
{%- endmacro %}

{%- set thinks = thinking is not defined or thinking %}
{%- set effort = thinking_effort if thinking_effort is defined else 'max' %}
{%- if tools %}
    {%- set heading = '# Tools\nHere are the available tools, described in JSONSchema.\n\n' %}
    {{- turn('system', ' type="tool-declare"', heading ~ '```json\n' ~ sorted_json(tools) ~ '\n```') }}
{%- endif %}
{%- if thinks and effort %}
    {%- if effort not in ['low', 'high', 'max'] %}
        {{- raise_exception('thinking_effort should be low, high or max.') }}
    {%- endif %}
    {{- turn('system', ' type="thinking-effort"',
        '`thinking_effort` guides on how much to think in your thinking channel (not including the response channel), '
        ~ 'supported values include `low`, `medium`, `high`, and `max`.\n'
        ~ 'Now the system is invoked with `thinking_effort=' ~ effort ~ '`.') }}
{%- endif %}

{%- set latest = namespace(calls=[], results=0) %}
{%- for message in messages %}
    {%- set named, text = attribute('name', message.name) if message.name else '', message.content or '' %}
    {%- if text is not string %}
        {%- set text = text | map(attribute='text') | join('') %}
    {%- endif %}
    {%- if message.role == 'assistant' %}
        {%- set latest.calls = message.tool_calls or [] %}
        {%- set latest.results = 0 %}
        {%- set reasoning = message.reasoning_content or '' %}
        {{- turn('assistant', named,
            (element('think', '', reasoning if reasoning | trim else '') if thinks else '')
            ~ element('response', '', text)
            ~ (element('tools', '', calls(latest.calls)) if latest.calls else '')) }}
    {%- elif message.role == 'tool' %}
        {%- set is_paired = latest.results < latest.calls | length %}
        {%- set name = latest.calls[latest.results].function.name if is_paired else message.name %}
        {%- if not name %}
            {{- raise_exception("A tool's result needs a call before it, or a name.") }}
        {%- endif %}
        {%- set latest.results = latest.results + 1 %}
        {{- turn('tool', attribute('tool', name) ~ attribute('index', latest.results), text) }}
    {%- elif message.role in ['system', 'user'] %}
        {{- turn(message.role, named, text) }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt -%}
    <|open|>message role="assistant"<|sep|><|open|>{{ 'think' if thinks else 'response' }}<|sep|>
{%- endif %}"""

# llama.cpp knows the format by the tag that opens the calls, so that is spelled out.
_DEEPSEEK_V41 = r"""
{%- macro text_of(message) %}
    {%- set content = message.content or '' %}
    {{- content if content is string else content | map(attribute='text') | join('\n\n') }}
{%- endmacro %}
{%- macro parameter(key, is_text, value) -%}
    <｜DSML｜ parameter name="{{ key }}" string="{{ is_text }}">{{ value }}</｜DSML｜ parameter>
{%- endmacro %}
{%- macro invoke(name, body) %}
    {{- '<｜DSML｜ invoke name="' ~ name ~ '">\n' ~ body ~ '\n</｜DSML｜ invoke>\n' }}
{%- endmacro %}
{%- macro calls(body) %}
    {{- '\n\n<｜DSML｜ calls>\n' ~ body ~ '</｜DSML｜ calls>' }}
{%- endmacro %}

{%- macro parameters(values) %}
    {%- for key, value in values.items() %}
        {{- '' if loop.first else '\n' }}
        {{- parameter(key, 'true', value) if value is string else parameter(key, 'false', value | tojson) }}
    {%- endfor %}
{%- endmacro %}
{%- macro invokes(listed) %}
    {%- for call in listed %}
        {{- invoke(call.function.name, parameters(call.function.arguments)) }}
    {%- endfor %}
{%- endmacro %}

{%- macro described(listed) %}
    {{- '\n\n## Tools\n\n' ~ "You have access to a set of tools to help answer the user's question. " }}
    {{- 'You can invoke tools by writing a "<｜DSML｜ calls>" block like the following:' }}
    {%- set example = parameter('$PARAMETER_NAME', 'true|false', '$PARAMETER_VALUE') ~ '\n...' %}
    {{- calls(invoke('$TOOL_NAME', example) ~ invoke('$TOOL_NAME2', '...')) }}
    {{- '\n\nString parameters should be specified as is and set `string="true"`. For all other types (numbers, ' }}
    {{- 'booleans, arrays, objects), pass the value in JSON format and set `string="false"`.\n\n' }}
    {{- 'If thinking_mode is enabled (triggered by <think>), you MUST output your complete reasoning inside ' }}
    {{- '<think>...</think> BEFORE any tool calls or final response.\n\n' }}
    {{- 'Otherwise, output directly after </think> with tool calls or final response.\n\n' }}
    {{- '### Available Tool Schemas\n\n' }}
    {%- for tool in listed %}
        {{- tool.function | tojson ~ '\n' }}
    {%- endfor %}
    {{- '\nYou MUST strictly follow the above defined tool name and parameter schemas to invoke tool calls.\n' }}
{%- endmacro %}

{%- set thinks = enable_thinking if enable_thinking is defined else thinking is not defined or thinking %}
{%- set has_system = messages[0].role == 'system' %}
{{- '<｜begin▁of▁sentence｜>' ~ ('<｜System｜>' if thinks or has_system or tools else '') }}
{%- if thinks %}
    {%- set effort, levels = reasoning_effort or 'high', {'low': 50, 'high': 75, 'max': 100} %}
    {%- set effort = levels[effort] if effort is string and effort in levels else effort %}
    {%- if not (effort is integer and effort >= 1 and effort <= 100) %}
        {{- raise_exception('reasoning_effort should be low, high, max, or a number from 1 to 100.') }}
    {%- endif %}
    {{- 'Reasoning Effort: ' ~ effort ~ ' (range 1-100, the higher the value, the more thorough the reasoning)\n\n' }}
{%- endif %}
{{- (text_of(messages[0]) if has_system else '') ~ (described(tools) if tools else '') }}

{#- Without tools, the thinking before the last question is dropped. #}
{%- set latest = namespace(question=-1, role='') %}
{%- for message in messages %}
    {%- if message.role in ['user', 'system'] and not tools %}
        {%- set latest.question = loop.index0 %}
    {%- endif %}
{%- endfor %}
{%- for message in messages %}
    {%- if message.role == 'assistant' %}
        {%- set keeps = thinks and loop.index0 > latest.question %}
        {{- '<｜Assistant｜>' ~ ('<think>' ~ (message.reasoning_content or '') if keeps else '') ~ '</think>' }}
        {{- text_of(message) ~ (calls(invokes(message.tool_calls)) if message.tool_calls else '') }}
        {{- '<｜end▁of▁sentence｜>' }}
    {%- elif message.role in ['user', 'tool'] %}
        {{- '\n\n' if latest.role in ['user', 'tool'] else '<｜User｜>' }}
        {{- text_of(message) if message.role == 'user' else '<tool_result>' ~ text_of(message) ~ '</tool_result>' }}
    {%- elif message.role == 'system' and not loop.first %}
        {{- '<｜System｜>' ~ text_of(message) }}
    {%- endif %}
    {%- set latest.role = message.role %}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<｜Assistant｜>' ~ ('<think>' if thinks else '</think>') }}
{%- endif %}"""
# DeepSeek-V4-Flash-Vision has the same vocabulary and another format, so the model decides.
_BY_MODEL = dict.fromkeys(("deepseek_v41", "deepseek41"), _DEEPSEEK_V41)


def with_built_in_template(tokenizer: Tokenizer, model_type: str) -> Tokenizer:
    """Gives a tokenizer without a chat template ours, if we have one. `model_type` may be a GGUF's architecture."""
    template = _KIMI_K3 if tokenizer.has_xtml else _BY_MODEL.get(model_type)
    return tokenizer.with_template(template) if template and not tokenizer.settings.templates else tokenizer
