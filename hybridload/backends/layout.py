"""How a matrix lies in memory for the kernels, on the CPU and on the GPU."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from hybridload._native import GPU_ALIGNMENT, GROUP, INTERLEAVED_ROWS
from hybridload.errors import UnsupportedError
from hybridload.formats.stored import LoadedBytes, StoredTensor
from hybridload.formats.tensor_types import COLUMN_MAJOR, FLOATS, INTEGER_FOUR_BIT, TYPES, TensorType
from hybridload.schema.table import Part
from hybridload.views import Index, View, as_array


@dataclass(frozen=True, eq=False)
class Layout:
    """Evenly spaced rows of a stored tensor, or its columns as rows; and the orders that remain to be applied."""

    tensor: StoredTensor
    rows: range
    transposed: bool = False
    output_order: Index | None = None  # row i of the view is row `output_order[i]` of the tensor
    input_order: Index | None = None  # column i of the view is column `input_order[i]` of the tensor

    @property
    def span(self) -> range:
        """The stored rows that it touches, and those between them."""
        return range(self.tensor.shape[0]) if self.transposed else range(self.rows[0], self.rows[-1] + 1)

    def _extent(self, tensor: StoredTensor, has_its_rows: bool) -> tuple[StoredTensor, range]:
        row_bytes = tensor.size // tensor.shape[0]
        rows = self.span if has_its_rows else range(tensor.shape[0])
        return tensor, range(rows.start * row_bytes, rows.stop * row_bytes)

    def extents(self) -> list[tuple[StoredTensor, range] | None]:
        """The bytes to stream of its values, scales, zero points and groups. Scales that are few stay mapped."""
        tensor, scales = self.tensor, self.tensor.scales
        values = self._extent(tensor, tensor.type.name not in COLUMN_MAJOR)
        if not scales or not tensor.has_many_scales:
            return [values]
        return [
            values,
            self._extent(scales.tensor, scales.block_rows == 1 and not scales.column_major),
            self._extent(scales.zeros.tensor, False) if scales.zeros else None,
            self._extent(scales.groups.tensor, False) if scales.groups and scales.is_act_order else None,
        ]

    def input_sources(self) -> NDArray[np.int32]:
        """For each stored column, its place in the view's input."""
        assert self.input_order is not None
        return np.argsort(as_array(self.input_order)).astype(np.int32)


def layout_of(view: View, *, in_order: bool = False) -> Layout | None:
    """Finds a view's rows in its stored tensor, or returns None if the view must be copied first.

    A quantized matrix that is needed transposed must be. `in_order` is for callers that cannot apply orders themselves.
    """
    tensor, rows, columns = view.source, view.rows, view.columns
    if not isinstance(tensor, StoredTensor) or view.functions or not tensor.type.runnable:
        return None
    if view.transposed:
        plain = tensor.type.name in FLOATS and not tensor.scales
        if not (
            plain and isinstance(rows, range) and rows.step == 1 and isinstance(columns, range) and columns.step <= 2
        ):
            return None
        start = tensor.offset + tensor.type.bytes_of(rows.start * tensor.shape[1])
        return Layout(
            StoredTensor(tensor.name, tensor.storage, start, (len(rows), tensor.shape[1]), tensor.type), columns, True
        )
    if len(columns) != tensor.shape[1]:
        return None
    input_order = None if isinstance(columns, range) else columns
    if in_order and not (isinstance(rows, range) and input_order is None):
        return None
    if isinstance(rows, range):
        return Layout(tensor, rows, input_order=input_order)
    return Layout(tensor, range(int(as_array(rows).min()), int(as_array(rows).max()) + 1), False, rows, input_order)


def is_reordered(view: View) -> bool:
    """Whether the inputs or the outputs of a product with a view must be put in another order."""
    layout = layout_of(view)
    return layout is not None and not (layout.input_order is None and layout.output_order is None)


def copy_type(view: View) -> TensorType:
    """The type of the copy that a view gets if it has no layout."""
    return TYPES["F32" if next(view.tensors()).type.name == "F64" else "F16"]


def runnable_layout(view: View, *, in_order: bool = False) -> Layout:
    """The view's layout, or that of a copy in floats.

    Of 4-bit safetensors, only latent attention's keys are copied. They are needed transposed, across their groups.
    """
    if layout := layout_of(view, in_order=in_order):
        return layout
    origin, stored_type = next(view.tensors()), copy_type(view)
    if view.is_grouped_four_bit and not view.transposed:
        raise UnsupportedError(
            f"{origin.name} in {origin.files[0]} is {origin.type.name}, and this model needs it in an order in which "
            "it cannot be multiplied. Convert the model to a GGUF.",
            name=origin.name,
        )
    copy = view.values().astype(f"<f{stored_type.block_bytes}")
    storage = LoadedBytes(copy.ravel().view(np.uint8), origin.storage.path)
    return Layout(StoredTensor(origin.name, storage, 0, view.shape, stored_type), range(len(copy)))


def _is_copied(view: View) -> bool:
    return not isinstance(view.source, StoredTensor) or (view.transposed and view.shape[1] > 1 and not layout_of(view))


def bytes_of(view: View) -> int:
    """The memory that a view takes while it runs: its share of the file, or its copy in F16."""
    values, tensor = view.shape[0] * view.shape[1], view.source
    if not isinstance(tensor, StoredTensor) or _is_copied(view):
        return 2 * values
    scales = (tensor.full_size - tensor.size) * values // (tensor.shape[0] * tensor.shape[1]) if tensor.scales else 0
    return tensor.type.bytes_of(values) + scales


def repacked_bytes_of(view: View) -> int:
    """The bytes of a view that cannot be used as the file has them."""
    if _is_copied(view):
        return bytes_of(view)
    stored_type = next(view.tensors()).type
    return stored_type.bytes_of(view.shape[0] * view.shape[1]) if stored_type.name in COLUMN_MAJOR else 0


_CACHE_LINE = 64


def interleaved_bytes_of(view: View) -> int:
    """The most bytes of a view's interleaved copy. It is 0 if there can be none."""
    tensor, (rows, columns) = view.source, view.shape
    if not isinstance(tensor, StoredTensor) or view.transposed or view.functions or not tensor.type.runnable:
        return 0
    if rows < INTERLEAVED_ROWS:
        return 0
    row_bytes = -(-bytes_of(view) // rows) + tensor.type.bytes_of(-columns % GROUP)
    size = -(-rows // INTERLEAVED_ROWS) * (INTERLEAVED_ROWS * row_bytes + (_CACHE_LINE if tensor.scales else 0))
    return size + -size % _CACHE_LINE


_WIDEST_LOAD = 16  # bytes; it may start at a matrix's last one


def aligned(size: int) -> int:
    """Rounds a size up as a GPU's allocations are."""
    return size + -size % GPU_ALIGNMENT


@dataclass(frozen=True)
class GpuLayout:
    """How one matrix lies on a GPU: its rows, and then any scales, zero points, groups and factor."""

    type: str  # the kernels' name for it
    rows: int
    columns: int
    row_bytes: int
    scale_type: str | None = None  # of scales that lie apart
    block_rows: int = 1
    block_columns: int = 1
    has_factor: bool = False

    def offsets(self) -> tuple[list[int], int]:
        """Where its scales, zero points, groups and factor start, or 0 for what it lacks; and where all of it ends."""
        scales = -(-self.rows // self.block_rows) * -(-self.columns // self.block_columns)
        sizes = (
            scales * TYPES[self.scale_type].block_bytes if self.scale_type else 0,
            scales if self.type in ("INT4_ZEROS", "INT4_ACT_ORDER") else 0,
            4 * self.columns if self.type == "INT4_ACT_ORDER" else 0,
            4 if self.has_factor else 0,
        )
        *starts, end = accumulate(map(aligned, sizes), initial=aligned(self.rows * self.row_bytes + _WIDEST_LOAD))
        return [start if size else 0 for start, size in zip(starts, sizes)], end

    @property
    def size(self) -> int:
        return self.offsets()[1]


def _gpu_layout(layout: Layout, keeps_grid: bool, is_act_order: bool) -> GpuLayout:
    tensor, scales = layout.tensor, layout.tensor.scales
    rows = len(layout.rows if layout.output_order is None else layout.output_order)
    columns = tensor.shape[0 if layout.transposed else 1]
    on_gpu = GpuLayout(tensor.kernel_type, rows, columns, tensor.type.bytes_of(columns))
    if not scales:
        return on_gpu
    return replace(
        on_gpu,
        type="INT4_ACT_ORDER" if is_act_order and tensor.type.name in INTEGER_FOUR_BIT else on_gpu.type,
        scale_type=tensor.scale_type,
        block_rows=min(scales.block_rows, rows) if keeps_grid else 1,
        block_columns=min(scales.block_columns, columns),
        has_factor=scales.global_scale is not None,
    )


def _follows_grid(layout: Layout) -> bool:
    """Whether blocks of scales, counted from its first row, are the stored ones. If not, each row gets its own."""
    scales, rows = layout.tensor.scales, layout.rows
    if not scales or rows[0] // scales.block_rows == rows[-1] // scales.block_rows:
        return True
    return layout.output_order is None and rows.step == 1 and rows.start % scales.block_rows == 0


def gpu_layouts_of(layouts: Sequence[Layout]) -> list[GpuLayout]:
    """The GPU layouts of a stack of matrices, which are equal if their types are."""
    keeps_grid = all(map(_follows_grid, layouts))
    is_act_order = any(layout.tensor.kernel_type == "INT4_ACT_ORDER" for layout in layouts)  # some may be in order
    return [_gpu_layout(layout, keeps_grid, is_act_order) for layout in layouts]


def gpu_bytes_of(part: Part, views: Sequence[View]) -> list[int]:
    """The bytes on a GPU of each of a part's items. Of the weights, only act-order's groups are read."""
    if not part.columns or "conv1d" in part.role:  # as float32
        return [aligned(4 * view.shape[0] * view.shape[1]) for view in views]
    layouts = [layout_of(view, in_order=bool(part.count) or part.layer is None) for view in views]
    gpu_layouts = iter(gpu_layouts_of([layout for layout in layouts if layout]))
    sizes = []
    for view, layout in zip(views, layouts):
        copy = copy_type(view)
        on_gpu = next(gpu_layouts) if layout else GpuLayout(copy.name, *view.shape, copy.bytes_of(view.shape[1]))
        has_input_order = layout and layout.input_order is not None
        sizes.append(on_gpu.size + (aligned(4 * on_gpu.columns) if has_input_order else 0))
    return sizes
