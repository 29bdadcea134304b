"""The jobs of a soak. Each writes down what it did, for the audit to hold against its record."""

import random
from dataclasses import dataclass

from benchmarks.stage import FREE_MIB
from tests.bench import OTHER_USER

USERS = (OTHER_USER, OTHER_USER + 1, OTHER_USER + 2)

# It takes its memory late, and mostly all that it was promised, so that the referee sees any overbooking.
# It answers SIGTERM with exit 0, so that the audit sees any false success.
# It saves a file and loads it again, reads code that is being edited, and appends to a file of the project.
_JOB = """
code: {project}
command: |
  trap 'exit 0' TERM
  echo "$LAUNCH_JOB_ID $CUDA_VISIBLE_DEVICES" >> /workspace/output/began
  echo $LAUNCH_JOB_ID > best.pt
  echo "this is $LAUNCH_JOB_ID"
  sleep {late:.2f}; gpu-alloc {mib} || exit 99; for _ in 1 2 3 4; do sleep {held:.2f}; done
  code=$(( {number} % 10 ? 0 : 3 ))
  cat best.pt version.sh > /workspace/output/read
  echo $LAUNCH_JOB_ID >> results.csv
  echo $code >> /workspace/output/ended
  exit $code
gpus: {gpus}
preemptible: {preemptible}
{sweep}
"""


@dataclass(frozen=True)
class Batch:
    """One `launch`: a single job or a sweep."""

    name: str
    user: int
    runs: int
    detached: bool
    job: str


def batches(chance: random.Random, jobs: int) -> list[Batch]:
    made: list[Batch] = []
    while left := jobs - sum(batch.runs for batch in made):
        runs = min(left, chance.randint(5, 25) if chance.random() < 0.15 else 1)
        whole = runs == 1 and chance.random() < 0.2
        is_slow = chance.random() < 0.25  # Long enough to be suspended or preempted, and small enough for the RAM.
        share = FREE_MIB if whole else chance.randint(4000, 30_000)
        user = USERS[len(made) % len(USERS)]
        job = _JOB.format(
            project=f"project-{user}",
            late=chance.uniform(0, 0.5),
            held=(chance.uniform(4, 8) if is_slow else chance.uniform(0.3, 1.5)) / 4,
            mib=1000 if is_slow else share,
            preemptible=chance.random() < (0.5 if is_slow else 0.1),
            gpus=chance.choice((1, 1, 2)) if whole else f"{{memory: {share}MiB}}",
            number="${{ number }}" if runs > 1 else len(made),
            sweep=f"sweep: {{number: {list(range(1, runs + 1))}}}" if runs > 1 else "",
        )
        made.append(Batch(f"batch{len(made)}", user, runs, chance.random() < 0.3, job))
    return made
