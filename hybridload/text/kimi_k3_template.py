"""A chat template for Kimi-K3, whose release has none: it writes its prompts with Python code, which is never run.

The format is XTML: XML in which tokens take the place of the angle brackets.
"""

KIMI_K3_TEMPLATE = r"""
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
