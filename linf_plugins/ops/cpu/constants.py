"""Turning a kernel's small integer argument into a constant of its inner loop."""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic


def specialised(function: Any, values: range) -> Any:
    """For kernels: `specialised(f, values)(n, rest)` is `f(n, *rest)`.

    `f` must be `inline`. It is copied once for each of the values, so that LLVM unrolls whatever depends on n,
    and once for any other.
    """

    def choose(typing: Any, value: Any, rest: Any) -> Any:
        kind = types.Dispatcher(function)
        signature = kind.get_call_type(typing, (value, *rest), {})

        def emit(context: Any, builder: Any, _signature: Any, args: Any) -> None:
            call, others = context.get_function(kind, signature), cgutils.unpack_tuple(builder, args[1])
            done, otherwise = builder.append_basic_block(), builder.append_basic_block()
            switch = builder.switch(args[0], otherwise)
            for n in values:
                switch.add_case(constant := context.get_constant(value, n), case := builder.append_basic_block())
                builder.position_at_end(case)
                call(builder, [constant, *others])
                builder.branch(done)
            builder.position_at_end(otherwise)
            call(builder, [args[0], *others])
            builder.branch(done)
            builder.position_at_end(done)

        return types.void(value, rest), emit

    return intrinsic(choose)
