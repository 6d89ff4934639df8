// Calls the server. Paths are relative, so that the page also works behind a proxy's prefix.

export class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

// The key is kept for this tab only.
export const apiKey = {
  get: () => sessionStorage.getItem("apiKey"),
  set: (key) => sessionStorage.setItem("apiKey", key),
};

async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if (apiKey.get()) headers.Authorization = `Bearer ${apiKey.get()}`;
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new ApiError(body?.error?.message ?? `Status ${response.status}.`, response.status);
}

export async function listModels() {
  return (await (await call("v1/models")).json()).data;
}

// Yields each chunk of a streamed reply.
export async function* streamChat(request, signal) {
  const body = JSON.stringify({ ...request, stream: true, stream_options: { include_usage: true } });
  const response = await call("v1/chat/completions", { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const events = (unread + read.value).split("\n\n");
    unread = events.pop();
    for (const event of events) {
      const data = event.slice("data: ".length);
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new ApiError(chunk.error.message);
      yield chunk;
    }
  }
  throw new ApiError("The connection closed before the reply was complete.");
}

export function explain(error) {
  return error instanceof ApiError ? error.message : "The server cannot be reached. Is it running?";
}
