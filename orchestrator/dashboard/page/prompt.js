// The box that sends a prompt through the server's OpenAI routes, and streams the answer.

import { Refusal, streamChunks } from "./api.js";
import { byId, element, setText } from "./dom.js";
import { counted, duration } from "./format.js";

let running = null;

export function setUpPrompt() {
  byId("prompt-form").addEventListener("submit", (event) => {
    event.preventDefault();
    if (!running) send();
  });
  byId("prompt").addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) byId("prompt-form").requestSubmit();
  });
  byId("stop").addEventListener("click", () => running?.abort());
}

export function showTargets({ model, adapters }) {
  const [select, names] = [byId("target"), [model, ...adapters]];
  if (names.length === select.length && names.every((name, index) => name === select[index].value)) return;
  const chosen = select.value;
  select.replaceChildren(...names.map((name) => Object.assign(element("option", "", name), { value: name })));
  if (names.includes(chosen)) select.value = chosen;
}

async function send() {
  running = new AbortController();
  [byId("send").disabled, byId("stop").disabled] = [true, false];
  setText(byId("answer"), "");
  setText(byId("answer-error"), "");
  setText(byId("answer-note"), "Waiting for the first token");
  try {
    setText(byId("answer-note"), await answerInAnyMode(running.signal));
  } catch (error) {
    setText(byId("answer-note"), running.signal.aborted ? "Stopped" : "");
    const message = error instanceof Refusal ? error.message : `The connection failed: ${error.message}`;
    if (!running.signal.aborted) setText(byId("answer-error"), message);
  } finally {
    running = null;
    [byId("send").disabled, byId("stop").disabled] = [false, true];
  }
}

async function answerInAnyMode(signal) {
  try {
    return await answer(signal);
  } catch (error) {
    if (byId("mode").value !== "chat" || !error.message.includes("has no chat template")) throw error;
    byId("mode").value = "completion";
    return `No chat template, so a completion · ${await answer(signal)}`;
  }
}

// Gives a line about the finished answer.
async function answer(signal) {
  const content = byId("prompt").value;
  const [path, input] =
    byId("mode").value === "chat"
      ? ["v1/chat/completions", { messages: [{ role: "user", content }] }]
      : ["v1/completions", { prompt: content }];
  const options = { model: byId("target").value, max_tokens: byId("max-tokens").valueAsNumber };
  const body = { ...input, ...options, stream: true, return_timings: true };
  let last = null;
  for await (last of streamChunks(path, body, signal)) {
    const [choice] = last.choices;
    if (!choice) continue;
    setText(byId("answer-note"), "Answering");
    const thought = choice.delta?.reasoning_content;
    if (thought) append(element("span", "note", thought));
    append(choice.text ?? choice.delta.content ?? "");
  }
  const [{ first_token_ms, last_token_ms }] = last.timings;
  const tokens = counted(last.usage.completion_tokens, "token");
  return `${tokens} in ${duration(last_token_ms)}, the first after ${duration(first_token_ms)}`;
}

function append(piece) {
  const box = byId("answer");
  const isAtEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 8;
  box.append(piece);
  if (isAtEnd) box.scrollTop = box.scrollHeight;
}
