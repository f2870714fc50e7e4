"""Translates the PTX that our kernels compile to into C. An instruction that it does not know raises."""

import re
from collections import defaultdict
from pathlib import Path

FORMULAS = {
    **{"add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "mad": "{0} * {1} + {2}", "div": "{0} / {1}"},
    **{"rem": "{0} % {1}", "and": "{0} & {1}", "or": "{0} | {1}", "xor": "{0} ^ {1}", "not": "~{0}", "neg": "-{0}"},
    **{"min": "{0} < {1} || {1} != {1} ? {0} : {1}", "max": "{0} > {1} || {1} != {1} ? {0} : {1}", "mov": "{0}"},
    **{"abs": "{0} <= 0 ? 0 - {0} : {0}", "sqrt": "sqrt({0})", "rcp": "1 / {0}", "ex2": "exp2({0})", "cvta": "{0}"},
    **{"copysign": "copysign({1}, {0})", "prmt": "permute((u64){1} << 32 | {0}, {2})"},
}
COMPARISONS = {"eq": "{0} == {1}", "ne": "{0} < {1} || {0} > {1}", "lt": "{0} < {1}", "le": "{0} <= {1}"}
COMPARISONS |= {"gt": "{0} > {1}", "ge": "{0} >= {1}", "nan": "{0} != {0} || {1} != {1}"}
COMPARISONS |= {"num": "{0} == {0} && {1} == {1}"}
ROUNDINGS = {"rni": "rint", "rmi": "floor", "rzi": "trunc", "rpi": "ceil"}
SPECIAL = {"%tid.x": "tid", "%ntid.x": "ntid", "%ctaid.x": "ctaid", "%nctaid.x": "nctaid"}


def to_c(ptx):
    ptx = re.sub(r"//.*", "", ptx)
    translator, tables, shared_bytes = Translator(), [], 0
    for name, values in re.findall(r"\.global \.align \d+ \.b8 (\w+)\[\d+\] = (\{.*?\})", ptx):
        tables.append(f"static u8 {name}[4096 * 4 + 1] __attribute__((aligned(16))) = {values};")
        translator.symbols[name] = f"(u64){name}"
    for name, size in re.findall(r"\.shared \.align \d+ \.b8 ([\w$]+)\[(\d+)\]", ptx):
        translator.symbols[name], shared_bytes = str(shared_bytes), shared_bytes + int(size)
    most_threads, body = re.search(r"\.maxntid (\d+).*?\{(.*)\}", ptx, re.DOTALL).groups()
    lines = [translator.statement(text) for text in re.sub(r"(\$\w+:)", r"\1;", body).split(";")]
    return "\n".join(
        [
            f"enum {{ REGISTERS = {len(translator.registers)}, SHARED_BYTES = {shared_bytes} }};",
            f"enum {{ MAX_THREADS = {most_threads} }};",
            Path(__file__).with_name("threads.h").read_text(),
            *tables,
            "static void advance(Thread *t, u32 tid) { Value *r = t->r; switch (t->resume) { case 0:;",
            *lines,
            "} }",
        ]
    )


class Translator:
    def __init__(self):
        self.registers = defaultdict(lambda: len(self.registers))
        self.symbols, self.pauses = dict(SPECIAL), 0

    def read(self, operand, kind):
        if operand in self.symbols:
            return f"(({kind}){self.symbols[operand]})"
        if operand[:2] in ("0f", "0d"):
            return f"(Value){{.u64 = 0x{operand[2:]}ull}}.{kind}"
        if re.fullmatch(r"-?(0x\w+|\d+)U?", operand):
            return f"(({kind}){operand.removesuffix('U')}ull)"
        return f"r[{self.registers[operand]}].{kind}"

    def write(self, operand, kind, value):
        """An integer fills its register, since a narrow load may be read at any width."""
        return f"{self.read(operand, kind if kind[0] == 'f' else kind[0] + '64')} = ({kind})({value});"

    def pause(self, state):
        self.pauses += 1
        return f"t->state = {state}; t->resume = {self.pauses}; return; case {self.pauses}:;"

    def statement(self, text):
        text = text.lstrip("{} \t\n").strip()
        if not text or text.startswith((".reg", ".shared", ".pragma")):
            return ""
        if text.endswith(":"):
            return text + ";"
        negated, guard, opcode, rest = re.fullmatch(r"(?:@(!?)(\S+)\s+)?(\S+)\s*(.*)", text, re.DOTALL).groups()
        code = self.instruction(*opcode.split("."), operands=re.findall(r"\{.*?\}|[^,\s]+", rest))
        return f"if ({negated}{self.read(guard, 'u8')}) {{ {code} }}" if guard else code

    def instruction(self, name, *flags, operands):
        if name in ("ret", "bra", "bar"):
            return {"ret": "t->state = DONE; return;", "bra": f"goto {''.join(operands)};"}.get(name) or self.pause(
                "WAITING"
            )
        kind = "u8" if flags[-1] == "pred" else re.sub("^b", "u", flags[-1])
        target, *sources = operands
        if name in ("ld", "st"):
            return self.memory(name, flags, kind, *(operands if name == "ld" else operands[::-1]))
        if name == "mov" and "{" in "".join(operands):
            return self.halves(kind, *operands)
        if name == "shfl" and "bfly" in flags:
            fetched = self.write(target.split("|")[0], kind, f"threads[tid ^ {self.read(sources[1], kind)}].shown")
            return f"t->offered = {self.read(sources[0], kind)}; {self.pause('SHUFFLING')} {fetched}"
        values = [self.read(source, kind) for source in sources]
        if name == "cvt":
            return self.conversion(flags, target, values[0])
        if name == "setp":
            unordered = " || " + COMPARISONS["nan"] if flags[0].endswith("u") else ""
            return self.write(target, "u8", (COMPARISONS[flags[0].removesuffix("u")] + unordered).format(*values))
        if "wide" in flags or "hi" in flags:
            wide = f"{kind[0]}{2 * int(kind[1:])}"
            product = f"({wide}){values[0]} * {values[1]}" + "".join(f" + {self.read(s, wide)}" for s in sources[2:])
            return self.write(target, *((wide, product) if "wide" in flags else (kind, f"{product} >> {kind[1:]}")))
        return self.write(target, kind, self.formula(name, flags, kind, sources).format(*values))

    def formula(self, name, flags, kind, sources):
        if name == "fma":
            return ("fma_down" if "rm" in flags else "fmaf" if kind == "f32" else "fma") + "({0}, {1}, {2})"
        if name == "selp":
            return self.read(sources[2], "u8") + " ? {0} : {1}"
        if name in ("shl", "shr"):
            count, bits = self.read(sources[1], "u32"), kind[1:]
            return f"({kind[0]}128){{0}} {'<<' if name == 'shl' else '>>'} ({count} < {bits} ? {count} : {bits})"
        if name == "bfe" and kind[0] == "u":
            return f"{{0}} >> {sources[1]} & ((1ull << {sources[2]}) - 1)"
        if name == "bfe":
            return f"(s64)((u64){{0}} << (64 - {sources[1]} - {sources[2]})) >> (64 - {sources[2]})"
        if name == "bfi":
            return f"insert_bits({{0}}, {{1}}, {sources[2]}, {sources[3]})"
        if flags[-1] == "pred":
            return {"not": "!{0}", "mov": "!!{0}"}.get(name) or FORMULAS[name]
        return FORMULAS[name]

    def conversion(self, flags, target, value):
        if flags[-2] == "bf16":
            return self.write(target, "u16", f"to_bf16({value.replace('.f32', '.u32')})")
        value = f"{ROUNDINGS.get(flags[0], '')}({value})"
        return self.write(target, flags[-2], f"fmin(fmax({value}, 0), 1)" if "sat" in flags else value)

    def halves(self, kind, target, source):
        bits = int(kind[1:]) // 2
        if "{" in source:
            low, high = (self.read(part, f"u{bits}") for part in re.findall(r"[^{},\s]+", source))
            return self.write(target, kind, f"({kind}){high} << {bits} | {low}")
        parts = enumerate(re.findall(r"[^{},\s]+", target))
        return " ".join(self.write(part, f"u{bits}", f"{self.read(source, kind)} >> {i * bits}") for i, part in parts)

    def memory(self, name, flags, kind, registers, address):
        registers, (base, _, offset) = re.findall(r"[^{},\s]+", registers), address.strip("[]").partition("+")
        if "param" in flags:
            start = f"parameters[{base.rpartition('_')[2]}]"
        else:
            space, size = "shared" if "shared" in flags else "global", len(registers) * int(kind[1:]) // 8
            start = f"{space}_at({self.read(base, 'u64')} + {offset or 0}, {size})"
        moves = (
            self.write(register, kind, f"p[{i}]") if name == "ld" else f"p[{i}] = {self.read(register, kind)};"
            for i, register in enumerate(registers)
        )
        return f"{{ {kind} *p = ({kind} *){start}; {' '.join(moves)} }}"
