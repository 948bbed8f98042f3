"""Write docs/findings.md from the rules: python -m labkit.rules > docs/findings.md"""

from labkit.rules.registry import MODULES
from labkit.rules.rule import KEEP_FP32

_INTRODUCTION = """# The findings of `labkit check`

Look up a finding by its code. The codes are stable. `repaired.onnx` is written only if every \
finding has a repair, and the result matches the original. This page is \
[generated from the rules](code.md#add-a-rule)."""
_SECTIONS = {
    "refusal": "Nodes that TensorRT is known to refuse",
    "failure": "Any other failure of TensorRT",
    "misreading": "Settings that TensorRT accepts and misreads",
    "graph": "Faults of the model, on any TensorRT",
    "overflow": "Values too large for fp16",
    "difference": "Outputs that are wrong",
    "guard": "Raised by `build_engine` alone",
}


def page() -> str:
    lines = [_INTRODUCTION]
    for stage, title in _SECTIONS.items():
        lines += [f"\n## {title}\n", "| Code | Meaning | Repair | What to do |", "|---" * 4 + "|"]
        for module in (module for module in MODULES if module.rule.stage == stage):
            rule, meaning = module.rule, " ".join((module.__doc__ or "").split())
            repair = "Keeps nodes in fp32" if rule.repair == KEEP_FP32 else "Rewrites the graph"
            lines.append(
                f"| `{rule.code}` | {meaning} | {repair if rule.repair else 'None'} | {rule.fix} |"
            )
    return "\n".join(lines)


if __name__ == "__main__":
    print(page())
