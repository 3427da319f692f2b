// Requests to the dashboard's server, each with the token.

/** Move the token out of the address bar. Session storage, unlike a cookie, is private to this port and tab. */
export function takeToken() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (!token) return;
  sessionStorage.setItem("token", token);
  history.replaceState(null, "", location.pathname + location.search);
}

const TIMEOUT_MS = 30_000;
export const NO_ANSWER = "The dashboard does not answer.";

export class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export async function request(path, method = "GET", body = undefined) {
  const headers = { authorization: `Bearer ${encodeURIComponent(sessionStorage.getItem("token") ?? "")}` };
  const options = { method, headers, body: JSON.stringify(body), signal: AbortSignal.timeout(TIMEOUT_MS) };
  const response = await fetch(`api/${path}`, options).catch(() => {
    throw new ApiError(0, `${NO_ANSWER} Is it still running?`);
  });
  if (response.ok) return response;
  const { message } = await response.json().catch(() => ({ message: `The dashboard answered ${response.status}.` }));
  throw new ApiError(response.status, message);
}

export const get = async (path) => (await request(path)).json();
