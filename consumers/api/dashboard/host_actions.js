// The actions that a host, or a selection of hosts, can take now. The API says which, by the controller's own rules.

import { api, mayAct } from "./api.js";
import { ask } from "./ask.js";
import { Preview } from "./host_preview.js";
import { shared } from "./shared.js";
import { html, useEffect, useState } from "./ui.js";
import { counted, number, sentence } from "./words.js";

const AT_A_TIME = 1000;
const REFRESH_MS = 2000;
const MOST_HOURS = 366 * 24;

/** Each is said of one host. What the mode makes of it is the preview's to say. */
const ACTIONS = {
  cordon: { title: "Cordon", effect: "is marked to be kept from new work until a person uncordons it. Its jobs run on, and no repair starts." },
  uncordon: {
    title: "Uncordon",
    effect: "has its cordon lifted. Unless it is in repair or quarantine, it returns untested and the evidence against it is voided.",
  },
  drain: { title: "Drain", effect: "is emptied and repaired now, whatever the budget and any pause. A repair that is under way goes on." },
  burn_in: { title: "Burn in", effect: "is emptied and tested, and repaired if it fails." },
  quarantine: { title: "Quarantine", effect: "is emptied, gets a ticket, and stays out until a person releases it." },
  release: { title: "Release", effect: "counts as repaired, and returns to service once it has passed a burn-in." },
  maintenance: {
    title: "Maintenance", question: "Start maintenance of", fields: { verb: "maintenance", seconds: 3600 },
    effect: "is left alone by automation and pages no one, for the hours below. No work is moved off it or kept off it.",
  },
  end_maintenance: {
    title: "End maintenance", question: "End the maintenance of", fields: { verb: "maintenance", seconds: 0 },
    effect: "is acted on and paged for again. If it was emptied for its maintenance, it is tested first.",
  },
  confirm: { title: "Real fault", question: "Record a real fault on", effect: "stays as it is. This counts for the rules that blamed it." },
  false_alarm: { title: "False alarm", question: "Record a false alarm on", effect: "stays as it is. This counts against the rules that blamed it." },
  retire: { title: "Retire", effect: "leaves the fleet, and its reports are ignored. No work is moved off it." },
};

function* parts(items) {
  for (let at = 0; at < items.length; at += AT_A_TIME) yield items.slice(at, at + AT_A_TIME);
}

const look = (route, body) => api(`commands/${route}`, { body, writes: false });

/** The previews of the parts as one, in which each limit has what all the parts add to it. */
async function previewOf(fields, names, onProgress = () => {}) {
  const answers = [];
  const limits = new Map();
  let led = true;
  for (const subjects of parts(names)) {
    onProgress(answers.length);
    const part = await look("preview", { ...fields, subjects });
    answers.push(...part.answers);
    led = part.led;
    for (const each of part.limits) {
      const key = JSON.stringify([each.limit, each.group_kind, each.group, each.set_by]);
      limits.set(key, { ...each, added: each.added + (limits.get(key)?.added ?? 0) });
    }
  }
  return { answers, limits: [...limits.values()], led };
}

function secondsOf(hours) {
  const seconds = Math.round(Number(hours) * 3600);
  if (!(seconds >= 60 && seconds <= MOST_HOURS * 3600)) throw new Error("Give the hours that it lasts, from a minute to 366 days");
  return seconds;
}

/** Each host is expected at the version that was previewed, so nothing is done to one that has changed since. */
async function giveAll(body, answers, onAnswer) {
  for (const [version, alike] of Map.groupBy(answers, (answer) => answer.version)) {
    for (const subjects of parts(alike.map((answer) => answer.subject))) {
      const given = await api("commands", { body: { ...body, subjects, expected_version: version } });
      onAnswer(given.answers);
    }
  }
}

function open(action, names, first, onDone) {
  const { title, question = title, effect, fields = { verb: action } } = ACTIONS[action];
  const progress = shared({ preview: first, done: 0, refusals: [] });
  const update = (change) => progress.set({ ...progress.get(), ...change });
  const left = new Set(first.answers.map((answer) => answer.subject));

  function onAnswer(answers) {
    const taken = answers.filter((answer) => !answer.refused);
    for (const answer of taken) left.delete(answer.subject);
    const { done, refusals } = progress.get();
    update({ done: done + taken.length, refusals: [...refusals, ...answers.filter((answer) => answer.refused)] });
  }

  async function send(why, { hours }) {
    const body = { ...fields, ...why, ...(action === "maintenance" && { seconds: secondsOf(hours) }) };
    const ready = progress.get().preview.answers.filter((answer) => answer.changes && left.has(answer.subject));
    if (!ready.length) throw new Error("No host is left that this would change");
    update({ refusals: [] });
    const failure = await giveAll(body, ready, onAnswer).catch((error) => error);
    const { refusals } = progress.get();
    if (!failure && !refusals.length) return onDone?.();
    await previewOf(fields, [...left]).then((preview) => update({ preview }), () => {});
    const refused = names.length === 1 ? `Refused: ${refusals[0]?.refused}` : `${counted(refusals.length, "host")} refused`;
    throw failure ?? new Error(`${refused}. The preview now shows what Confirm would do`);
  }

  const Body = () => html`
    <${Preview} ...${progress.use()} isOne=${names.length === 1} />
    ${action === "maintenance" && html`<label>Hours <input name="hours" inputmode="decimal" autocomplete="off" aria-required="true" /></label>`}`;
  ask({
    question: `${question} ${names.length === 1 ? names[0] : counted(names.length, "host")}?`,
    effect: `${names.length === 1 ? "The" : "Each"} host ${effect}`,
    body: html`<${Body} />`,
    send,
  });
}

/** `{ actions, error }`. A small selection is asked about again and again, and a large one only when it or `stamp` changes. */
function useOffers(names, stamp) {
  const key = names.join("\n");
  const [state, setState] = useState({});
  useEffect(() => {
    let timer, isOver = false;
    async function read() {
      const found = new Set();
      try {
        for (const subjects of parts(names)) {
          if (isOver) return;
          for (const action of (await look("offers", { subjects })).actions) found.add(action);
          if (!isOver) setState({ actions: [...found] });
        }
      } catch (error) {
        if (!isOver) setState({ error });
        return (timer = setTimeout(read, REFRESH_MS));
      }
      if (names.length <= 100) timer = setTimeout(read, REFRESH_MS);
    }
    read();
    return () => {
      isOver = true;
      clearTimeout(timer);
    };
  }, [key, stamp]);
  return state;
}

function Offered({ names, only, version, onDone }) {
  const [rounds, setRounds] = useState(0);
  const [note, setNote] = useState("");
  const [isBusy, setIsBusy] = useState(false);
  const { actions, error } = useOffers(names, `${version} ${rounds}`);

  function finished() {
    setRounds((count) => count + 1);
    onDone?.();
  }

  async function choose(action) {
    if (isBusy) return;
    setIsBusy(true);
    const tell = (count) => setNote(count ? `Previewing: ${number(count)} of ${number(names.length)}…` : "");
    try {
      open(action, names, await previewOf(ACTIONS[action].fields ?? { verb: action }, names, tell), finished);
      setNote("");
    } catch (failure) {
      setNote(`No preview: ${failure.message}.`);
    }
    setIsBusy(false);
  }

  const offered = Object.keys(ACTIONS).filter((action) => actions?.includes(action) && (!only || only.includes(action)));
  return html`
    <div class="actions" role="group" aria-label="Actions" aria-busy=${!actions && !error}>
      ${offered.map((action) => html`
        <button key=${action} aria-disabled=${isBusy} onClick=${() => choose(action)}>${ACTIONS[action].title}</button>`)}
      <span class="faint" role="status">${error ? `${sentence(error.message)}, so no action is offered.` : note}</span>
    </div>`;
}

/** `only` narrows the actions. A change of `version` has them looked up again at once. */
export function HostActions({ names, ...more }) {
  return mayAct() && names.length > 0 && html`<${Offered} names=${[...names]} ...${more} />`;
}
