// Asks the dashboard for a page, and puts whatever goes wrong into words for the reader.

// The server gives a query 15 seconds.
const DEFAULT_TIMEOUT_SECONDS = 20;

export class RequestError extends Error {
  // `status` is undefined if no answer came.
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export async function load(url, { timeout = DEFAULT_TIMEOUT_SECONDS, ...options } = {}) {
  let response, text;
  try {
    response = await fetch(url, { ...options, signal: AbortSignal.timeout(timeout * 1000) });
    text = await response.text();
  } catch (error) {
    throw new RequestError(
      error.name === "TypeError"
        ? "The dashboard cannot be reached."
        : "The dashboard or its database is not answering.",
    );
  }
  const page = new DOMParser().parseFromString(text, "text/html");
  const { status } = response;
  if (!page.querySelector("main[data-refresh]") && status !== 204) {
    // A proxy's error page, or the login of the site around the dashboard.
    const message = `Another server answered for the dashboard, with status ${status}.`;
    throw new RequestError(`${message} Try reloading.`, status);
  }
  if (status === 401) throw new RequestError("You are signed out. Reload to sign in.", status);
  if (!response.ok) throw new RequestError(page.getElementById("problem").textContent, status);
  return { page, url: response.url };
}
