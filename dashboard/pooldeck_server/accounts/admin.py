from typing import Any

from django.contrib import admin
from django.contrib.auth.admin import UserAdmin
from django.contrib.auth.models import Group

from pooldeck_server.accounts.models import Membership, Project, Token, User


class ReadOnlyAdmin(admin.ModelAdmin):
    """For rows that only actions may write, since nodes and viewers must hear of each change."""

    def has_add_permission(self, *_: Any, **__: Any) -> bool:
        return False

    has_change_permission = has_delete_permission = has_add_permission


class MembershipInline(admin.TabularInline):
    model = Membership
    extra = 0


@admin.register(User)
class PooldeckUserAdmin(UserAdmin):
    fieldsets = [
        (None, {"fields": ["username", "password", "email", "unix_account"]}),
        ("Access", {"fields": ["is_active", "is_staff", "is_superuser"]}),
    ]
    list_filter = ["is_superuser", "is_active"]
    inlines = [MembershipInline]


@admin.register(Project)
class ProjectAdmin(admin.ModelAdmin):
    list_display = ["name", "created_at"]
    inlines = [MembershipInline]


admin.site.register(Token, ReadOnlyAdmin, list_display=["hint", "user", "name", "last_used_at", "revoked_at"])
# Rights come from project roles.
admin.site.unregister(Group)
