"""What a run executes, whichever back end starts it."""

from launcher.plan.run import Plan, make_plan, run_name, with_defaults

__all__ = ["Plan", "make_plan", "run_name", "with_defaults"]
