// Calls to the server. Paths are relative, so that they pass through a proxy's prefix.

const PATIENCE_MS = 5000;

let key = null;

export const hasKey = () => key !== null;

export function setKey(value) {
  key = value;
}

// The server, or a proxy, has answered with an error.
export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

async function call(path, { headers = {}, ...options }) {
  if (key !== null) headers.Authorization = `Bearer ${key}`;
  const response = await fetch(path, { headers, ...options });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Refusal(body?.error?.message ?? `HTTP status ${response.status}`, response.status);
}

export async function fetchSnapshot() {
  return (await call("dashboard/data", { signal: AbortSignal.timeout(PATIENCE_MS) })).json();
}

export function post(path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  return call(path, { method: "POST", headers, body: JSON.stringify(body), signal });
}

// Yields the chunks of a streamed response.
export async function* streamChunks(path, body, signal) {
  const response = await post(path, body, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Refusal(chunk.error.message, response.status);
      yield chunk;
    }
  }
  throw new Error("the stream ended early");
}
