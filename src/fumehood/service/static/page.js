// The workload writes most of what this page shows, and decides when calls come and go. So text enters only
// through `element`, and only the person's own choice opens a request: an update never does.

const INTERVAL = 1000; // ms between updates
const PATIENCE = 15000; // ms for the server to answer
const PAUSE = 700; // ms before the buttons work: a click meant for what was there before must not land on them
const MAX_CHARACTERS = 1_000_000; // in one request; more would stall the tab
const MAX_FIELDS = 5000;
const MAX_SUMMARY = 120; // characters in a line of the lists
// Controls, direction marks, every space but the plain one, and whatever else is drawn as nothing.
const UNSEEN = /(?! )[\p{C}\p{Z}\p{Default_Ignorable_Code_Point}\u2800]/gu;

const $ = (selector) => document.querySelector(selector);
let session = null; // { token }; an answer from the server counts only for the session that asked
let reading = null; // the open request

// Text

function element(tag, className, text = "") {
  const made = document.createElement(tag);
  made.className = className;
  made.textContent = text;
  return made;
}

const visible = (text) => text.replace(UNSEEN, (c) => `\\u{${c.codePointAt(0).toString(16)}}`);
const summary = (text) => visible(text.slice(0, MAX_SUMMARY)) + (text.length > MAX_SUMMARY ? "…" : "");
const when = (time) => new Date(time).toLocaleString("sv"); // 2030-01-31 23:59:00, in local time

// A number as it was sent: a double would show 9007199254740993 as its neighbour.
class Exact {
  constructor(value, source) {
    const rounded = Math.abs(value) > Number.MAX_SAFE_INTEGER ? " (rounded by this browser)" : "";
    this.text = source ?? value + rounded;
  }
}
const exactly = (_, value, context) => (typeof value === "number" ? new Exact(value, context?.source) : value);

function* fields(name, value) {
  if (value instanceof Exact) {
    yield [name, value.text];
  } else if (typeof value === "string" && /[\n"]/.test(value)) {
    // In a box and without quotes, or a JSON body would be escaped twice.
    yield [name, value.split("\n").map(visible).join("\n"), "block"];
  } else if (value && typeof value === "object" && Object.keys(value).length) {
    for (const [key, item] of Object.entries(value)) {
      const word = /^[\w-]+$/.test(key) ? key : JSON.stringify(key);
      yield* fields(Array.isArray(value) ? `${name}[${key}]` : (name && name + ".") + word, item);
    }
  } else if (name) {
    yield [name, visible(JSON.stringify(value))];
  }
}

// Every action that the answer covers. Null if that is too much to draw, as a part could mislead.
function describe(request) {
  const parts = request.actions.map(({ name, resource, attributes: { tainted, ...attributes }, unreadable }) => [
    "Action",
    `${name} ${resource}`,
    [fields("", attributes), Object.keys(unreadable).length ? fields("unreadable", unreadable) : []],
  ]);
  if (Object.keys(request.shown).length) parts.push(["Details", "", [fields("", request.shown)]]);
  const body = element("div", "");
  let [characters, count] = [0, 0];
  const fits = (text) => (characters += text.length) <= MAX_CHARACTERS && ++count <= MAX_FIELDS;
  for (const [heading, target, groups] of parts) {
    if (!fits(target)) return null;
    const list = element("dl", "");
    body.append(element("h3", "", heading), element("p", "text target", visible(target)), list);
    for (const group of groups) {
      for (const [name, text, kind = ""] of group) {
        if (!fits(name + text)) return null;
        list.append(element("dt", "text", visible(name)), element("dd", `text ${kind}`, text));
      }
    }
  }
  return body;
}

// The open request

class Reading {
  constructor(request) {
    this.id = request.id; // these buttons answer this ID for as long as they exist
    this.state = "waiting"; // then "sending", then "over"
    const body = describe(request);
    this.whole = body !== null;
    const facts = element("dl", "");
    const known = { Sandbox: request.sandbox_id, Rule: request.rule ?? "(built in)", Principal: request.principal };
    for (const [name, text] of Object.entries({ ...known, "Waits until": when(request.expires) })) {
      if (text) facts.append(element("dt", "", name), element("dd", "text", visible(text)));
    }
    const warnings = [
      request.shown.not_seen && visible(String(request.shown.not_seen)),
      request.tainted && "This sandbox has read untrusted content.",
      body && /[^\0-\x7f]/.test(body.textContent) && "This request has characters outside ASCII, which can look like others.",
      !body && "This request is too long to show in full, so it cannot be approved here. Use `fumehood approvals`.",
    ].filter(Boolean);
    this.reason = Object.assign(element("input", ""), { maxLength: 1000, placeholder: "Reason, for the log" });
    this.reason.ariaLabel = "Reason";
    this.deny = Object.assign(element("button", "deny", "Deny"), { onclick: () => this.answer(false) });
    this.approve = Object.assign(element("button", "approve", "Approve"), { onclick: () => this.answer(true) });
    this.outcome = Object.assign(element("p", "outcome"), { role: "status" });
    const controls = element("div", "answer");
    controls.append(this.reason, this.deny, this.approve);
    const notes = warnings.map((text) => element("p", "warning", text));
    $("#reading").replaceChildren(element("h2", "", this.id), facts, ...notes, body ?? "", controls, this.outcome);
    if ($("#reading").getBoundingClientRect().top < 0) scrollTo(0, 0); // it is read from its start
    this.pause();
  }

  // Again whenever the window comes forward, as another may have covered it until the last moment.
  pause() {
    clearTimeout(this.timer);
    this.deny.disabled = this.approve.disabled = true;
    if (this.state !== "waiting" || !document.hasFocus()) return;
    this.timer = setTimeout(() => {
      this.deny.disabled = false;
      this.approve.disabled = !this.whole;
    }, PAUSE);
  }

  become(state, words) {
    this.state = state;
    this.reason.disabled = state !== "waiting";
    this.outcome.textContent = words;
    this.pause();
  }

  async answer(approve) {
    this.become("sending", "Sending…");
    try {
      await api(session, `approvals/${encodeURIComponent(this.id)}`, { approve, reason: this.reason.value });
      this.become("over", approve ? "Approved." : "Denied.");
    } catch (error) {
      const late = error.status === 404 || error.status === 409;
      this.become(late ? "over" : "waiting", `${error.status ? "Not taken" : "Not confirmed"}: ${error.message}`);
    }
  }
}

// The lists

// Entries that stay are left alone, and so keep the focus and any selection.
function reconcile(list, items, make) {
  const fresh = new Map(items.map((item) => [item.id, item]));
  for (const entry of [...list.children]) if (!fresh.delete(entry.dataset.id)) entry.remove();
  for (const item of fresh.values()) list.appendChild(make(item)).dataset.id = item.id;
}

function waitingEntry(request) {
  const entry = element("button", "entry");
  const more = request.actions.length > 1 ? `, and ${request.actions.length - 1} more` : "";
  entry.append(
    element("span", "text", summary(`${request.action} ${request.resource}`)),
    element("span", "quiet", request.sandbox_id + more),
  );
  entry.onclick = () => {
    for (const other of $("#waiting").children) other.ariaCurrent = String(other === entry);
    reading = new Reading(request);
  };
  return entry;
}

function sandboxEntry(sandbox) {
  const entry = element("div", "entry");
  entry.append(element("span", "text", sandbox.id), element("span", "quiet", `since ${when(sandbox.started)}`));
  for (const label of Object.entries(sandbox.labels ?? {})) entry.append(element("span", "text", summary(label.join("="))));
  return entry;
}

function show(approvals, sandboxes) {
  reconcile($("#waiting"), approvals, waitingEntry);
  reconcile($("#sandboxes"), sandboxes.filter(({ status }) => status === "running"), sandboxEntry);
  document.title = approvals.length ? `(${approvals.length}) Fumehood` : "Fumehood";
  if (reading?.state === "waiting" && !approvals.some(({ id }) => id === reading.id)) {
    reading.become("over", "This call no longer waits: it ended, timed out or was answered elsewhere.");
  }
}

// The server

async function api({ token }, path, body) {
  const response = await fetch(`v1/${path}`, {
    method: body ? "POST" : "GET",
    headers: { Authorization: `Bearer ${token}`, ...(body && { "Content-Type": "application/json" }) },
    body: body && JSON.stringify(body),
    credentials: "omit",
    cache: "no-store",
    redirect: "error",
    signal: AbortSignal.timeout(PATIENCE),
  });
  if (response.ok) return body ? null : JSON.parse(await response.text(), exactly);
  const { error = `status ${response.status}` } = await response.json().catch(() => ({}));
  throw Object.assign(new Error(visible(error)), { status: response.status });
}

function say(words) {
  if ($("#status").textContent !== words) $("#status").textContent = words; // or a screen reader repeats it
}

function leave(words = "") {
  session = reading = null;
  show([], []);
  $("#reading").replaceChildren();
  $("main").hidden = $("#leave").hidden = true;
  $("#login").hidden = false;
  say(words);
}

async function connect(token) {
  if (!/^[!-~]+$/.test(token)) return leave("That is not a token: it has spaces or characters outside ASCII.");
  leave("Connecting…");
  const mine = (session = { token });
  while (session === mine) {
    try {
      const [{ approvals }, { sandboxes }] = [await api(mine, "approvals"), await api(mine, "sandboxes")];
      if (session !== mine) return;
      $("main").hidden = $("#leave").hidden = false;
      $("#login").hidden = true;
      show(approvals, sandboxes);
      say("Live");
    } catch (error) {
      if (session !== mine) return;
      if (error.status === 401 || error.status === 403) return leave(`The token was refused: ${error.message}`);
      say(`Out of date, and trying again: ${error.message}`);
    }
    await new Promise((done) => setTimeout(done, INTERVAL));
  }
}

// A fragment is never sent to a server. It leaves the address bar at once.
function readFragment() {
  const token = location.hash.match(/^#token=(.+)/)?.[1];
  if (!token) return;
  history.replaceState(null, "", location.pathname);
  connect(token.replace(/%([0-9a-f]{2})/gi, (_, hex) => String.fromCharCode(parseInt(hex, 16))));
}

$("#login").onsubmit = (event) => {
  event.preventDefault();
  connect($("#token").value.trim());
  $("#token").value = "";
};
$("#leave").onclick = () => leave();
for (const name of ["focus", "blur", "visibilitychange"]) addEventListener(name, () => reading?.pause());
addEventListener("hashchange", readFragment);
readFragment();
