"""The routes for quotas and groups."""

from collections import Counter
from collections.abc import Iterable

from litestar import delete, get, patch

from dibs.config.settings import check_name
from dibs.core.events import SetGroup, SetQuota
from dibs.core.view import SchedulerView
from dibs.model import limits
from dibs.model.errors import InvalidError, NotFoundError, nearest
from dibs.model.records import Group, Quota
from dibs.model.resources import describe
from dibs.model.text.escaping import quote_short
from dibs.server.admin import quota_changes, quota_views
from dibs.server.admin.quota_changes import CheckedRemoval, GroupChange, QuotaChange
from dibs.server.admin.quota_views import GroupView, QuotaView
from dibs.server.api import auth
from dibs.server.process.state import RequestContext


@get("/quotas")
async def quotas(context: RequestContext) -> list[QuotaView]:
    """List the quotas that have been set.

    If there is a default quota, it comes first as the user `*`, and everyone who holds anything is listed.
    """
    return quota_views.quotas(context.commit_loop.view)


@patch("/quotas/{user:str}")
async def set_quota(context: RequestContext, user: str, data: QuotaChange) -> QuotaView:
    """Change a user's quota.

    Only admins may do this.
    """
    check_name("user", user)
    return await _change_quota(context, user, data)


@patch("/default-quota")
async def set_default_quota(context: RequestContext, data: QuotaChange) -> QuotaView:
    """Change the default quota, which gives each user whatever their own quota does not set."""
    return await _change_quota(context, None, data)


async def _change_quota(context: RequestContext, user: str | None, change: QuotaChange) -> QuotaView:
    commit_loop = context.commit_loop

    def step() -> None:
        view = commit_loop.view
        quota_changes.check_version("the quota", view.quota(user), change)
        quota = quota_changes.applied(view.quota(user), change, view.quota(None) if user else Quota())
        commit_loop.apply(SetQuota(user, quota, context.caller.admin))
        context.audit("quota.set", user or "default", quota_changes.summary(change), owner=user)

    await commit_loop.transact(step)
    answer = quota_views.quota(commit_loop.view, user)
    answer.notes = _strangers(context, [user] if user else []) + _unknown_resources(commit_loop.view, change)
    return answer


@delete("/quotas/{user:str}", status_code=200)
async def remove_quota(context: RequestContext, user: str, data: CheckedRemoval | None = None) -> QuotaView:
    """Remove a user's quota, so that the default quota applies to them."""
    return await _remove_quota(context, user, data)


@delete("/default-quota", status_code=200)
async def remove_default_quota(context: RequestContext, data: CheckedRemoval | None = None) -> QuotaView:
    """Remove the default quota."""
    return await _remove_quota(context, None, data)


async def _remove_quota(
    context: RequestContext, user: str | None, removal: CheckedRemoval | None
) -> QuotaView:
    commit_loop = context.commit_loop

    def step() -> None:
        view = commit_loop.view
        quota_changes.check_version("the quota", view.quota(user), removal)
        if view.quota(user) == Quota():
            if user is None:
                raise NotFoundError("there is no default quota")
            owners = [name for name in view.users if view.quota(name) != Quota()]
            raise NotFoundError(f"{quote_short(user)} has no quota of their own", nearest(user, owners))
        commit_loop.apply(SetQuota(user, Quota(), context.caller.admin))
        context.audit("quota.remove", user or "default", owner=user)

    await commit_loop.transact(step)
    return quota_views.quota(commit_loop.view, user)


@get("/groups")
async def groups(context: RequestContext) -> list[GroupView]:
    """List the groups."""
    view = context.commit_loop.view
    return [quota_views.group(view, name) for name in sorted(view.groups)]


@patch("/groups/{name:str}")
async def set_group(context: RequestContext, name: str, data: GroupChange) -> GroupView:
    """Make a group, or change one."""
    check_name("group", name)
    commit_loop = context.commit_loop

    def step() -> None:
        view = commit_loop.view
        quota_changes.check_version("the group", view.groups.get(name), data)
        if name not in view.groups and len(view.groups) >= limits.GROUPS:
            raise InvalidError(f"a site can have at most {limits.GROUPS:,} groups")
        group = quota_changes.applied_to_group(view.groups.get(name, Group(name)), data, view.pools_free)
        commit_loop.apply(SetGroup(name, group, context.caller.admin))
        context.audit("group.set", name, quota_changes.summary(data))

    await commit_loop.transact(step)
    view = commit_loop.view
    answer = quota_views.group(view, name)
    answer.notes = _strangers(context, data.members or ()) + _unknown_resources(view, data)
    answer.notes += [] if answer.members else [f"group {name} has no members; name them with --members"]
    answer.notes += _overpromised(view) if data.guarantee else []
    return answer


@delete("/groups/{name:str}", status_code=200)
async def remove_group(context: RequestContext, name: str, data: CheckedRemoval | None = None) -> GroupView:
    """Remove a group. Its members' jobs go on, and count against their next group if they have one."""
    commit_loop = context.commit_loop

    def step() -> GroupView:
        view = commit_loop.view
        quota_changes.check_version("the group", view.groups.get(name), data)
        if name not in view.groups:
            raise NotFoundError(f"there is no group {quote_short(name)}", nearest(name, view.groups))
        removed = quota_views.group(view, name)
        commit_loop.apply(SetGroup(name, None, context.caller.admin))
        context.audit("group.remove", name)
        return removed

    return await commit_loop.transact(step)


def _strangers(context: RequestContext, names: Iterable[str]) -> list[str]:
    """Returns a note for the names that the site has never seen, which may be mistyped."""
    unknown = sorted(context.commit_loop.store.access.strangers(set(names) - {context.process.owner}))
    if not unknown:
        return []
    shown = ", ".join(unknown[:10]) + (f" and {len(unknown) - 10:,} more" if len(unknown) > 10 else "")
    return [f"this site has never seen {shown}; check the spelling against dibs user ls"]


def _unknown_resources(view: SchedulerView, change: QuotaChange) -> list[str]:
    unknown = [name for name in change.resource if name not in view.total] if view.workers else []
    return [f"no worker has the resource {name}" for name in unknown]


def _overpromised(view: SchedulerView) -> list[str]:
    promised: Counter[str] = Counter()
    for group in view.groups.values():
        promised.update(dict(group.guarantee))
    return [
        f"the guarantees add up to {describe(name, amount)}, and the site has {describe(name, has)}, "
        "so they cannot all be kept"
        for name, amount in promised.items()
        if amount > (has := view.total.get(name, 0))
    ]


routers = [
    auth.routes("site", auth.ALSO_JOBS, [quotas, groups], any_account=True),
    auth.routes(
        "site",
        auth.ADMINS,
        [set_quota, remove_quota, set_default_quota, remove_default_quota, set_group, remove_group],
    ),
]
