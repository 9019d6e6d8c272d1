"""Turning a kernel's small integer argument into a constant of its inner loop."""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .target import routine


def specialised(function: Any, values: range) -> Any:
    """For kernels: `specialised(f, values)(n, rest)` is `f(n, *rest)`, or nothing if n is not among the values.

    `f` must be `inline`. It is copied once for each value, so that LLVM unrolls whatever depends on n.
    """

    def choose(typing: Any, value: Any, rest: Any) -> Any:
        kind = types.Dispatcher(function)
        signature = kind.get_call_type(typing, (types.int64, *rest), {})

        def emit(context: Any, builder: Any, _signature: Any, args: Any) -> None:
            call, others = context.get_function(kind, signature), cgutils.unpack_tuple(builder, args[1])
            done = builder.append_basic_block()
            switch = builder.switch(args[0], done)
            for n in values:
                constant, case = context.get_constant(types.int64, n), builder.append_basic_block()
                switch.add_case(constant, case)
                builder.position_at_end(case)
                call(builder, [constant, *others])
                builder.branch(done)
            builder.position_at_end(done)

        return types.void(types.int64, rest), emit

    chosen: Any = intrinsic(choose)
    return routine(lambda value, rest: chosen(value, rest))
