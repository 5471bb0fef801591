from django.urls import path

from pooldeck_server.team.sign_on import api, views

API = [path("logins/", api.logins), path("logins/token/", api.login_token)]
PAGES = [
    path("sign-in/device/", views.terminal),
    path("sign-in/with/<provider>/", views.begin, name="sign-on"),
    path("sign-in/with/<provider>/done/", views.finish, name="sign-on-done"),
]
