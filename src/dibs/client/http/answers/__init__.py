"""The types of the API's answers, as the client reads them from JSON.

Import this package only under `TYPE_CHECKING`, so that commands do not build these classes when they start.
Each class repeats one of the server's schemas, where the fields are described, and a test compares the two.
Times are RFC 3339 strings, and bytes are base64.
"""

# ruff: noqa: F403
from dibs.client.http.answers.access import *
from dibs.client.http.answers.calls import *
from dibs.client.http.answers.claims import *
from dibs.client.http.answers.files import *
from dibs.client.http.answers.jobs import *
from dibs.client.http.answers.overview import *
from dibs.client.http.answers.pages import *
from dibs.client.http.answers.site import *
from dibs.client.http.answers.workers import *
