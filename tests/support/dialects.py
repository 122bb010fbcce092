"""Real chat templates over a vocabulary of single bytes, so that every reply is cut at every byte."""

import re
from functools import cache

import tokenizers
import transformers

from hybridload.text.dialects import XTML
from hybridload.text.hf_tokenizers import TokenizerPipeline, serialized
from hybridload.text.prompt import prepared_chat
from hybridload.text.reply_text import ReplyText
from hybridload.text.tokenizer import TextSettings, Tokenizer
from hybridload.text.tool_calls import whole_calls
from hybridload.text.vocabulary import RULE_NAMED, Kind, Vocabulary, byte_alphabet

# Each with the token that ends a turn of calls.
TEMPLATES = {
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": "<|im_end|>",
    "Qwen-Qwen2.5-7B-Instruct": "<|im_end|>",
    "Qwen-Qwen3-0.6B": "<|im_end|>",
    "Qwen3-Coder": "<|im_end|>",
    "Qwen3.5-4B": "<|im_end|>",
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": "<|im_end|>",
    "NVIDIA-Nemotron-Nano-v2": "<SPECIAL_12>",
    "GLM-4.6": "<|observation|>",
    "GLM-4.7-Flash": "<|observation|>",
    "openai-gpt-oss-120b": "<|call|>",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": "<｜end▁of▁sentence｜>",
    "deepseek-ai-DeepSeek-V3.1": "<｜end▁of▁sentence｜>",
    "deepseek-ai-DeepSeek-V3.2": "<｜end▁of▁sentence｜>",
    "deepseek-ai-DeepSeek-V4": "<｜end▁of▁sentence｜>",
    "deepseek-ai-DeepSeek-V4.1": "<｜end▁of▁sentence｜>",
    "moonshotai-Kimi-K2": "<|im_end|>",
    "Kimi-K3": "<|end_of_msg|>",
    "inclusionai-ling-3.0-flash": "<|role_end|>",
    "StepFun3.5-Flash": "<|im_end|>",
    "tencent-Hy3": "<｜hy_eos:opensource｜>",
    "MiniMax-M1": "<end_of_sentence>",
    "MiniMax-M2": "[e~[",
    "MiniMax-M3": "[e~[",
    "Mistral-Small-3.2-24B-Instruct-2506": "</s>",
    "mistralai-Ministral-3-14B-Reasoning-2512": "</s>",
    "mistralai-Mistral-Nemo-Instruct-2407": "</s>",
    "meta-llama-Llama-3.1-8B-Instruct": "<|eot_id|>",
    "meta-llama-Llama-3.3-70B-Instruct": "<|eot_id|>",
    "google-gemma-4-31B-it": "<|tool_response>",
    "LFM2.5-8B-A1B": "<|im_end|>",
    "ibm-granite-granite-4.0": "<|end_of_text|>",
}
_MARKER = re.compile(
    r'<\|[\w"]+\|?>|<\w+\|>|<｜(?!DSML)[^<>]+｜>|｜DSML｜|\[/?[A-Z_]{4,}\]|\]<\]minimax\[>\[|</?(?:(?:mm:)?think|(?:minimax:)?tool_call|arg_key|arg_value)>'
    r"|</?\w+:opensource>"
)
_CHANNELS = ["<|start|>", "<|end|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|call|>", "<|return|>"]


def tool(name, properties, required=(), **more):
    described = {key: {"description": "Some value.", **schema} for key, schema in properties.items()}
    parameters = {"type": "object", "properties": described, "required": list(required), "additionalProperties": False}
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters, **more}}


@cache
def byte_tokenizer(template, controls=()):
    tokens, controls = list(byte_alphabet()), list(dict.fromkeys(["</s>", *controls]))
    kinds = [Kind.NORMAL] * len(tokens) + [Kind.CONTROL] * len(controls)
    document = Vocabulary(tokens + controls, kinds, RULE_NAMED["gpt-2"]).document()
    named = {"bos_token": "<s>", "eos_token": "</s>"}
    return Tokenizer(
        TokenizerPipeline(serialized(document)), TextSettings("bytes", named, templates={"default": template})
    )


def _template(llama_cpp_source, name):
    """The source package lacks DeepSeek-V4.1's, which writes calls as V4's does, but for the names of its tags."""
    if name == "deepseek-ai-DeepSeek-V4.1":
        earlier = _template(llama_cpp_source, "deepseek-ai-DeepSeek-V4")
        return re.sub(r"dsml_token \+ '(?:tool_)?", "dsml_token + ' ", earlier)
    return (llama_cpp_source / "models/templates" / f"{name}.jinja").read_text(encoding="utf-8")


def real_tokenizer(llama_cpp_source, name, with_controls):
    """gpt-oss's channels and Kimi-K3's brackets are always tokens."""
    template = _template(llama_cpp_source, name)
    with_controls |= name == "Kimi-K3"
    spelt = template.replace("{}", ":opensource") if "Hy3" in name else template
    controls = _CHANNELS if "gpt-oss" in name else sorted(_MARKER.findall(spelt)) if with_controls else ()
    return byte_tokenizer(template, tuple(controls))


def chat_of(tokenizer, messages, tools, choice=None, single_call=False):
    return prepared_chat(tokenizer, messages, tools, choice, None, single_call=single_call, context=10**6)


def written_by_template(tokenizer, end, question, tools, calls):
    """What transformers makes the assistant say, for calls given as names and arguments."""
    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(tokenizers.models.BPE()), bos_token="<s>", eos_token="</s>"
    )
    functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
    earlier = [{"id": f"abcdefgh{i}", "type": "function", "function": each} for i, each in enumerate(functions)]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "done"} for call in earlier]
    options = {"tools": tools, "chat_template": tokenizer.settings.templates["default"], "tokenize": False}
    prompt = theirs.apply_chat_template([question], add_generation_prompt=True, **options)
    whole = theirs.apply_chat_template(
        [question, {"role": "assistant", "content": "", "tool_calls": earlier}, *results], **options
    )
    prompt, whole = (text.partition(question["content"])[2] for text in (prompt, whole))
    shared = next((i for i, (a, b) in enumerate(zip(prompt, whole)) if a != b), len(prompt))
    reply = whole[len(re.sub("<[^>]*$", "", whole[:shared])) :]  # they may part within a tag
    return re.sub(
        rf"^\s*(<think[:\w]*>)?\s*</(mm:)?think[:\w]*>|^{re.escape(XTML.thinking[1])}", "", reply.partition(end)[0]
    )


def read_reply(tokenizer, tool_config, reply, prompt="<|start|>assistant", stop=()):
    """Its pieces. It is given as a text or as token ids."""
    text, pieces = (
        ReplyText(tokenizer, tokenizer.encode(prompt), stop, split_thinking=True, tool_config=tool_config),
        [],
    )
    for token in tokenizer.encode(reply) if isinstance(reply, str) else reply:
        if not text.stopped:
            pieces.append(text.feed(token))
    return [*pieces, text.finish()]


def calls_in(pieces):
    return [(call.name, call.arguments) for call in whole_calls(call for piece in pieces for call in piece.calls)]


def content_of(pieces):
    return "".join(piece.content for piece in pieces)
