"""Cuts a product into tiles: a block of rows, which a thread stages once, by some columns."""

from collections.abc import Iterator

from gerund.drivers.cpu.arguments import Arguments, Integer
from gerund.drivers.cpu.dsl import Val
from gerund.drivers.cpu.kernel import Context
from gerund.drivers.cpu.tile import TileCode
from gerund.graph.traced import least, most, pick

# In multiplications. Less is done sooner than it is handed to another thread.
_SMALLEST_TILE = 1 << 18
_TILES_PER_THREAD = 8
# In register tiles.
_LOWEST_BLOCK = 4


class Tiling(Arguments):
    rows: Integer
    per_block: Integer
    # Columns go in strips, and a block's strips in parts, of which a tile has one.
    strips: Integer
    parts: Integer

    def block(self, k: TileCode) -> tuple[Val, Val, Val]:
        """This tile's group, its first row and its number of rows."""
        group, block = divmod(k.tile // self.parts, self.rows.ceil_div(self.per_block))
        first = block * self.per_block
        return group, first, (self.rows - first).at_most(self.per_block)

    def is_new_block(self, k: TileCode) -> Val:
        return (k.previous_tile < 0) | (k.previous_tile // self.parts != k.tile // self.parts)

    def own_strips(self, k: TileCode) -> Iterator[Val]:
        part = k.tile % self.parts
        return k.range(part * self.strips // self.parts, (part + 1) * self.strips // self.parts)


def plan_tiles(
    context: Context, groups: int, rows: int, tallest: int, multiple: int, strips: int, cost: int
) -> tuple[int, Tiling]:
    """Blocks of at most `tallest` rows, a `multiple`. A row takes `cost` multiplications."""
    wanted = least(rows * cost // _SMALLEST_TILE, context.threads * _TILES_PER_THREAD)
    wanted = pick(context.threads > 1, wanted, 1)
    # Lower blocks read the weights more often, so they only make up for a lack of strips.
    blocks = least(wanted // most(strips * groups, 1), rows // (_LOWEST_BLOCK * multiple))
    blocks = most(blocks, -(-rows // tallest), 1)
    per_block = most(-(-rows // (blocks * multiple)), 1) * multiple
    blocks = -(-rows // per_block) * groups
    parts = least(most(-(-wanted // most(blocks, 1)), 1), strips)
    return blocks * parts, Tiling(rows=rows, per_block=per_block, strips=strips, parts=parts)
