import json
from typing import Any

from django.contrib import admin
from django.contrib.admin.options import BaseModelAdmin
from django.contrib.auth.admin import UserAdmin
from django.contrib.auth.models import Group
from django.db.models import Model
from django.forms import ModelForm
from django.http import HttpRequest

from pooldeck_server.core import live
from pooldeck_server.team.accounts.actions import revoke_access
from pooldeck_server.team.accounts.models import Membership, Project, User
from pooldeck_server.team.audit.recording import Kind, record


class SaveChangedFieldsAdmin(BaseModelAdmin):
    """An admin that saves only the fields its user changed. Its forms send back the values that they showed."""

    def formfield_for_dbfield(self, *arguments: Any, **options: Any) -> Any:
        if field := super().formfield_for_dbfield(*arguments, **options):
            field.show_hidden_initial = True
        return field

    def save_model(self, request: HttpRequest, row: Model, form: ModelForm, change: bool) -> None:
        row.save(update_fields=form.changed_data if change else None)
        live.changed(live.ACCESS)

    def construct_change_message(self, request: HttpRequest, form: Any, formsets: Any, add: bool = False) -> Any:
        message = super().construct_change_message(request, form, formsets, add)  # type: ignore[misc]
        edited = form.instance if hasattr(form, "instance") else form.user
        record(
            request.user, Kind.RIGHTS, f"Changed {edited} in Django's admin: {json.dumps(message, ensure_ascii=False)}"
        )
        return message

    def log_deletions(self, request: HttpRequest, rows: Any) -> Any:
        record(request.user, Kind.DELETION, f"Deleted {', '.join(map(str, rows))} in Django's admin.")
        return super().log_deletions(request, rows)  # type: ignore[misc]


class MembershipInline(SaveChangedFieldsAdmin, admin.TabularInline):
    model = Membership
    extra = 0


@admin.register(User)
class PooldeckUserAdmin(SaveChangedFieldsAdmin, UserAdmin):
    fieldsets = [
        (None, {"fields": ["username", "password", "email", "unix_account"]}),
        ("Access", {"fields": ["is_active", "is_staff", "is_superuser"]}),
    ]
    list_filter = ["is_superuser", "is_active"]
    inlines = [MembershipInline]

    def save_model(self, request: HttpRequest, row: Any, form: ModelForm, change: bool) -> None:
        super().save_model(request, row, form, change)
        if change and "is_active" in form.changed_data:
            revoke_access(row)


@admin.register(Project)
class ProjectAdmin(SaveChangedFieldsAdmin, admin.ModelAdmin):
    list_display = ["name", "created_at"]
    inlines = [MembershipInline]


# Permissions come from project roles, so Django's groups are unused.
admin.site.unregister(Group)
