"""Shows a reply as it comes, and its figures afterwards."""

from hybridload.cli.terminal import show, tell
from hybridload.generation.reply import Reply, Stats
from hybridload.generation.stream import Stream
from hybridload.sizes import format_size


def show_stream(stream: Stream) -> Reply:
    """The answer is a result, and the thinking a remark. Ctrl-C ends the reply as "cancelled"."""
    thinking = False
    with stream:
        try:
            for piece in stream:
                if piece.thinking:
                    tell(piece.thinking if thinking else f"Thinking: {piece.thinking}", end="")
                    thinking = True
                if piece.text:
                    if thinking:
                        tell("\n")
                    thinking = False
                    show(piece.text, end="")
        except KeyboardInterrupt:
            pass
    (tell if thinking else show)()
    assert stream.reply is not None
    return stream.reply


def speeds(stats: Stats) -> str:
    cached = f" after {stats.cached_tokens:,} cached" if stats.cached_tokens else ""
    return (
        f"prefill {stats.prompt_tokens - stats.cached_tokens:,} tokens{cached}, {stats.prefill_speed:,.0f}/s; "
        f"decode {stats.new_tokens:,} tokens, {stats.decode_speed:,.1f}/s"
    )


def details(stats: Stats) -> list[str]:
    lines = [speeds(stats)]
    if stats.gpu_hits or stats.ram_hits or stats.disk_reads:
        lines.append(
            f"experts: {stats.gpu_hits:,} found on the GPU, {stats.ram_hits:,} in RAM, {stats.disk_reads:,} on disk; "
            f"{format_size(stats.bytes_from_disk)} read from disk, {format_size(stats.bytes_to_gpu)} sent to the GPU"
        )
    if stats.acceptance_rate is not None:
        lines.append(f"draft: {stats.accepted_tokens:,} of {stats.drafted_tokens:,} ({stats.acceptance_rate:.0%}) kept")
    return lines
