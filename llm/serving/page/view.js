// Shows replies. Whatever a model or a user wrote goes in as text nodes, and never as markup.

export function element(tag, className = "", text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

function fromTemplate(id) {
  return document.getElementById(id).content.firstElementChild.cloneNode(true);
}

// One model's side of a turn. With tools, it holds several of the model's messages.
export class ReplyView {
  constructor(model, side) {
    this.root = fromTemplate("reply");
    this.root.classList.add(`side-${side}`);
    this.root.setAttribute("aria-label", model);
    this.root.querySelector("h3").textContent = model;
    this.parts = this.root.querySelector(".parts");
    [this.note, this.copy] = this.root.querySelector("footer").children;
    this.copy.onclick = async () => {
      await navigator.clipboard.writeText(this.answer);
      this.copy.textContent = "Copied";
      setTimeout(() => (this.copy.textContent = "Copy"), 1500);
    };
  }

  begin() {
    this.reasoning = element("details", "reasoning");
    this.reasoning.append(element("summary", "", "Reasoning"), element("div"));
    this.reasoning.open = true; // until the answer begins
    this.reasoning.hidden = this.copy.hidden = true;
    this.text = element("div", "text");
    this.text.dir = "auto";
    this.parts.append(this.reasoning, this.text);
    this.note.textContent = "";
    this.root.setAttribute("aria-busy", "true");
  }

  addReasoning(text) {
    this.reasoning.hidden = false;
    this.reasoning.lastChild.append(text);
  }

  addText(text) {
    if (!this.text.firstChild) this.reasoning.open = false;
    this.text.append(text);
  }

  // `onResults` gets the results that the user types in, one for each call.
  addCalls(calls, onResults) {
    const form = element("form", "calls");
    for (const call of calls) {
      const card = form.appendChild(fromTemplate("call"));
      card.querySelector("code").textContent = call.function.name;
      card.querySelector("pre").textContent = call.function.arguments;
    }
    form.append(element("button", "", calls.length > 1 ? "Send results" : "Send result"));
    form.onsubmit = (event) => {
      event.preventDefault();
      const results = Array.from(form.querySelectorAll("input"), (input) => input.value);
      this.closeCalls();
      onResults(results);
    };
    this.reasoning.open = false;
    this.parts.append(form);
  }

  // Results can be given only until the conversation moves on.
  closeCalls() {
    for (const button of this.parts.querySelectorAll(".calls button")) button.remove();
    for (const input of this.parts.querySelectorAll(".calls input")) input.disabled = true;
  }

  addError(message) {
    this.parts.append(element("p", "error", message));
  }

  end(note) {
    this.answer = this.text.textContent;
    // The pieces between pairs of fences are code.
    const pieces = this.answer.split(/\n*^```.*\n([^]*?)^```$\n*/m);
    this.text.replaceChildren(...pieces.map((text, i) => (i % 2 ? element("pre", "", text) : text)));
    this.text.normalize();
    this.note.textContent = note;
    this.copy.hidden = !(this.answer && navigator.clipboard);
    this.root.removeAttribute("aria-busy");
  }
}
