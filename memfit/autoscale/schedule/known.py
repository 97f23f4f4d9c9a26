"""The schedules that one model's steps have had."""


class KnownSchedules:
    """A `PlanCache` keeps one for as long as it lives, and hands it to each compilation."""
