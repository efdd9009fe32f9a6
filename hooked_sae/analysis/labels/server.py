"""An OpenAI-compatible server as a function from chat messages to a reply."""

import json
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from hooked_sae.analysis.labels.prompts import Messages
from hooked_sae.analysis.labels.replies import UnusableReplyError
from hooked_sae.io.sanitize import escape_unprintable
from hooked_sae.sae.options import check_number

_RETRYABLE_STATUS_CODES = (408, 409, 429)


class ChatServer:
    """A client of an OpenAI-compatible server, for use as the `llm` of `Features.label`.

    Requests go only to `url`: no key, header, address or proxy is read from the environment, and
    no redirect is followed.

    Args:
        url: The base URL, such as "http://localhost:8000/v1".
        model: The name of the model on that server.
        api_key: The bearer token, if the server requires one.
        timeout: Seconds to wait for each response.
        **options: Fields to add to each request body, such as `temperature`.

    Raises:
        ValueError: If `url` is not an HTTP or HTTPS URL.
        ModuleNotFoundError: If the `labels` extra is not installed.
    """

    def __init__(
        self,
        url: str,
        model: str,
        *,
        api_key: str | None = None,
        timeout: float = 120,
        **options: Any,
    ) -> None:
        if not isinstance(url, str) or urlsplit(url).scheme not in ("http", "https"):
            raise ValueError(f"url must be like 'http://localhost:8000/v1', got {url!r}.")
        try:
            import openai
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(
                'ChatServer needs the openai package: pip install ".[labels]" in the clone.',
                name="openai",
            ) from error
        self.model, self._options, self._openai = model, options, openai
        api_key = api_key or "none"
        self._client = openai.OpenAI(
            base_url=url,
            api_key=api_key,
            timeout=check_number("timeout", timeout),
            max_retries=0,  # `Labeller` retries, identically for every `llm`.
            http_client=openai.DefaultHttpxClient(
                follow_redirects=False,
                trust_env=False,
                event_hooks={"request": [partial(_replace_headers, api_key=api_key)]},
            ),
        )

    def __call__(self, messages: Messages) -> str:
        """Return the reply to `messages`.

        Raises:
            ValueError: For a non-retryable HTTP status, or a response without a complete reply.
        """
        body = {"model": self.model, "messages": messages} | self._options
        try:
            response_text = self._client.post("/chat/completions", cast_to=str, body=body)
        except self._openai.APIStatusError as error:
            if error.status_code >= 500 or error.status_code in _RETRYABLE_STATUS_CODES:
                raise
            raise ValueError(
                f"The server answered {error.status_code}: {escape_unprintable(error.message):.300}"
                ". Check url, model and api_key."
            ) from error
        return _parse_response(response_text)

    def __repr__(self) -> str:
        return f"ChatServer({self.model!r})"


def _parse_response(body: str) -> str:
    """Return the content of a chat completion, without any separately delivered reasoning."""
    try:
        choice = json.loads(body)["choices"][0]
        content, finish_reason = choice["message"].get("content") or "", choice.get("finish_reason")
        if not isinstance(content, str):
            content = "".join(part["text"] for part in content if part["type"] == "text")
    except (ValueError, LookupError, TypeError, AttributeError):
        cause = "The server returned no chat completion. Check url, model and api_key."
        raise UnusableReplyError(cause, body) from None
    if finish_reason in ("length", "content_filter", "error", "abort"):
        remedy = " Raise max_tokens." if finish_reason == "length" else ""
        raise UnusableReplyError(f"finish_reason is {finish_reason!r}.{remedy}", body)
    if not content.strip():
        raise UnusableReplyError("The server returned empty content.", body)
    return content


def _replace_headers(request: Any, api_key: str) -> None:
    """Rebuild the headers of an outgoing `request` from the caller's arguments alone.

    The openai client has no option to ignore the environment, and `OPENAI_CUSTOM_HEADERS` can set
    a header of any name, so none of the client's headers is kept.
    """
    # For a `url` with user:password, the HTTP client has just set basic authentication.
    has_basic_auth = request.url.username or request.url.password
    authorization = request.headers["Authorization"] if has_basic_auth else f"Bearer {api_key}"
    request.headers.clear()
    request.headers.update(
        {
            "Host": request.url.netloc.decode("ascii"),
            "Accept": "application/json",
            "Authorization": authorization,
            "Content-Length": str(len(request.content)),
            "Content-Type": "application/json",
            "User-Agent": "hooked-sae",
        }
    )
