// The chat. Each turn is a message from the user, and a reply from the model on each side.

import { apiKey, explain, listModels, streamChat } from "./api.js";
import { element, ReplyView } from "./view.js";

const byId = (id) => document.getElementById(id);
const settings = byId("settings");
const fields = settings.elements;
const input = byId("composer").elements.message;
const pickers = [...byId("models").querySelectorAll("select")];
const wideScreen = matchMedia("(min-width: 1000px)");
const EXAMPLE_TOOL = {
  name: "get_weather",
  description: "The current weather in a city.",
  parameters: { type: "object", properties: { city: { type: "string" } }, required: ["city"] },
};

let models = [];
// Each is { text, root, replies }, and a reply is { model, side, view, messages }.
let turns = [];
// An AbortController for each reply that is being generated.
const running = new Set();

function chosenModels() {
  return pickers.flatMap((picker) => models.filter((model) => model.id === picker.value));
}

function updateControls() {
  const isBusy = running.size > 0;
  const buttons = [byId("send"), byId("stop"), byId("retry")];
  if (buttons.includes(document.activeElement)) input.focus(); // it may be about to disappear
  byId("send").hidden = isBusy;
  byId("stop").hidden = !isBusy;
  byId("send").disabled = !models.length;
  byId("retry").disabled = isBusy || !turns.length;
  byId("welcome").hidden = turns.length > 0;
  const chosen = chosenModels();
  byId("welcome").querySelector("p").textContent =
    chosen.length > 1
      ? "Each message goes to both models, and each continues its own side of the conversation."
      : "Write a message below. The conversation is not saved.";
  byId("reasoning-setting").hidden = !chosen.some((model) => model.has_thinking_switch);
  byId("tools-setting").hidden = !chosen.some((model) => model.can_call_tools);
}

function showSettings(isShown) {
  settings.hidden = !isShown;
  byId("show-settings").setAttribute("aria-expanded", isShown);
}

// The value of a field that holds JSON. It is undefined if the field is empty or wrong.
function readJson(field, isValid, advice) {
  field.setCustomValidity("");
  if (!field.value.trim()) return undefined;
  try {
    const value = JSON.parse(field.value);
    if (isValid(value)) return value;
    field.setCustomValidity(advice);
  } catch (error) {
    field.setCustomValidity(`This is not valid JSON: ${error.message}`);
  }
  field.closest("details").open = true;
  return undefined;
}

// The settings as the fields of a request, or null after showing the user which one is wrong.
function readSettings() {
  const isObject = (value) => value?.constructor === Object;
  const isList = (value) => Array.isArray(value) && value.every(isObject);
  const hasTools = !byId("tools-setting").hidden;
  fields.tools.disabled = !hasTools;
  const tools = hasTools && readJson(fields.tools, isList, "Give a list of tools.");
  const schema = readJson(fields.schema, isObject, "Give a JSON schema, which is an object.");
  if (!settings.checkValidity()) {
    showSettings(true);
    settings.reportValidity();
    return null;
  }
  const request = {};
  for (const name of ["temperature", "top_p", "max_tokens", "seed"]) {
    if (fields[name].value) request[name] = fields[name].valueAsNumber;
  }
  if (tools?.length) {
    request.tools = tools.map((tool) => (tool.function ? tool : { type: "function", function: tool }));
  }
  if (schema) request.response_format = { type: "json_schema", json_schema: { name: "reply", schema } };
  return request;
}

// The conversation as one side has seen it. A turn that got no reply there is left out.
function messagesOf(side) {
  const messages = fields.system.value.trim() ? [{ role: "system", content: fields.system.value }] : [];
  for (const turn of turns) {
    const reply = turn.replies[side] ?? turn.replies[0];
    if (reply.messages.length || turn === turns.at(-1)) {
      messages.push({ role: "user", content: turn.text }, ...reply.messages);
    }
  }
  return messages;
}

// Follows new text, unless the user has scrolled up to read.
function keepingScroll(change) {
  const scroller = byId("scroller");
  const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 48;
  change();
  if (isAtEnd) scroller.scrollTop = scroller.scrollHeight;
}

function requestFor(reply, common) {
  const request = { ...common, model: reply.model.id, messages: messagesOf(reply.side) };
  if (fields.thinking.value && reply.model.has_thinking_switch) {
    request.chat_template_kwargs = { enable_thinking: fields.thinking.value === "true" };
  }
  // After a call's result, the model must be free to answer.
  if (common.tools && fields.must_call.checked && !reply.messages.length) request.tool_choice = "required";
  return request;
}

async function generate(reply, common) {
  const { view } = reply;
  const controller = new AbortController();
  const message = { role: "assistant", content: "", reasoning_content: "", tool_calls: [] };
  const started = performance.now();
  const notes = [];
  running.add(controller);
  keepingScroll(() => view.begin());
  updateControls();
  try {
    for await (const chunk of streamChat(requestFor(reply, common), controller.signal)) {
      const { delta = {}, finish_reason: reason } = chunk.choices[0] ?? {};
      keepingScroll(() => {
        if (delta.reasoning_content) view.addReasoning(delta.reasoning_content);
        if (delta.content) view.addText(delta.content);
      });
      message.reasoning_content += delta.reasoning_content ?? "";
      message.content += delta.content ?? "";
      message.tool_calls.push(...(delta.tool_calls ?? []).map(({ index, ...call }) => call));
      if (reason === "length") notes.push("Cut off at the token limit");
      if (chunk.usage) {
        const count = chunk.usage.completion_tokens;
        const seconds = (performance.now() - started) / 1000;
        notes.push(`${count} ${count === 1 ? "token" : "tokens"} in ${seconds.toFixed(1)} s`);
      }
    }
  } catch (error) {
    if (controller.signal.aborted) notes.push("Stopped");
    else keepingScroll(() => view.addError(explain(error)));
    message.tool_calls = [];
  }
  if (message.content || message.tool_calls.length) reply.messages.push(message);
  keepingScroll(() => {
    if (message.tool_calls.length) {
      view.addCalls(message.tool_calls, (results) => sendResults(reply, common, results));
    }
    view.end(notes.join(" · "));
  });
  byId("status").textContent = `${reply.model.id}: ${view.parts.innerText}`;
  running.delete(controller);
  updateControls();
}

function sendResults(reply, common, results) {
  const calls = reply.messages.at(-1).tool_calls;
  reply.messages.push(...calls.map(({ id }, i) => ({ role: "tool", tool_call_id: id, content: results[i] })));
  input.focus();
  generate(reply, common);
}

function addTurn(text, common) {
  for (const reply of turns.at(-1)?.replies ?? []) reply.view.closeCalls();
  const replies = chosenModels().map((model, side) => {
    return { model, side, view: new ReplyView(model.id, side), messages: [] };
  });
  const root = element("section", "turn");
  root.appendChild(element("p", "question", text)).dir = "auto";
  root.appendChild(element("div", "columns")).append(...replies.map((reply) => reply.view.root));
  turns.push({ text, root, replies });
  byId("turns").append(root);
  if (!wideScreen.matches) showSettings(false);
  for (const reply of replies) generate(reply, common);
  byId("scroller").scrollTop = byId("scroller").scrollHeight;
}

function stop() {
  for (const controller of running) controller.abort();
}

function fitInput() {
  input.style.height = "auto";
  input.style.height = `${input.scrollHeight}px`;
}

function askForKey() {
  const dialog = byId("key-dialog");
  const field = dialog.querySelector("input");
  dialog.querySelector(".error").hidden = !apiKey.get();
  field.value = "";
  dialog.onclose = () => {
    if (field.validity.valid) apiKey.set(field.value.trim());
    loadModels();
  };
  dialog.showModal();
}

async function loadModels() {
  try {
    models = await listModels();
  } catch (error) {
    if (error.status === 401) askForKey();
    else Object.assign(byId("failure"), { hidden: false, textContent: explain(error) });
    return;
  }
  for (const picker of pickers) picker.append(...models.map(({ id }) => new Option(id, id)));
  // The tuned model goes on the left, and its base on the right.
  const tuned = models.find((model) => model.parent === models[0].id) ?? models[0];
  pickers[0].value = tuned.id;
  pickers[1].value = tuned.parent ?? models.find((model) => model !== tuned)?.id ?? "";
  pickers[1].parentElement.hidden = models.length < 2;
  // So that both sides get the system prompt that the model was tuned with.
  fields.system.value ||= tuned.default_system ?? "";
  // A small model may never stop by itself.
  fields.max_tokens.value ||= Math.min(1024, ...models.map((model) => model.max_model_len >> 2));
  updateControls();
  input.focus();
}

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  const common = models.length && !running.size && input.value.trim() && readSettings();
  if (!common) return;
  addTurn(input.value, common);
  input.value = "";
  fitInput();
};
byId("retry").onclick = () => {
  const common = readSettings();
  if (!common) return;
  const { text, root } = turns.pop();
  root.remove();
  addTurn(text, common);
};
byId("new-chat").onclick = () => {
  stop();
  turns = [];
  byId("turns").replaceChildren();
  updateControls();
  input.focus();
};
byId("stop").onclick = stop;
byId("show-settings").onclick = () => showSettings(settings.hidden);
byId("example-tool").onclick = () => (fields.tools.value = JSON.stringify([EXAMPLE_TOOL], null, 2));
byId("models").onchange = updateControls;
settings.onsubmit = (event) => event.preventDefault();
settings.oninput = (event) => event.target.setCustomValidity("");
input.oninput = fitInput;
input.onkeydown = (event) => {
  // While an input method is composing, Enter only accepts its suggestion.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("composer").requestSubmit();
};
document.onkeydown = (event) => {
  if (event.key === "Escape") stop();
};
wideScreen.onchange = () => showSettings(wideScreen.matches);

showSettings(wideScreen.matches);
loadModels();
