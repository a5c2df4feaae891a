// Checks every query of the dashboards and alert rules against what sandtrail really sends.
//
//   node dashboards.mjs NPM_ROOT DASHBOARDS_DIR EMITTED.json PROMETHEUS_URL
//
// EMITTED.json is {"logs": [attribute names], "spans": [attribute names]}, resource attributes included.
// Its "totals" maps "FILE: PANEL" to the number that the panel must show.

import { readFileSync, readdirSync } from "node:fs";
import { createRequire } from "node:module";
import { join, resolve } from "node:path";

if (process.argv.length !== 6) {
  console.error("usage: node dashboards.mjs NPM_ROOT DASHBOARDS_DIR EMITTED.json PROMETHEUS_URL");
  process.exit(2);
}
const [npmRoot, folder, emittedFile, prometheus] = process.argv.slice(2);
const require = createRequire(resolve(npmRoot, "index.js"));
const read = (...path) => readFileSync(join(...path), "utf8");
const readYaml = (...path) => require("yaml").parse(read(...path));

const LANGUAGES = {
  prometheus: { parser: require("@prometheus-io/lezer-promql").parser, check: checkPromql },
  loki: { parser: require("@grafana/lezer-logql").parser, check: checkLogql },
  tempo: { parser: require("@grafana/lezer-traceql").parser, check: checkTraceql },
};
const GRAFANA_VARIABLES = {
  __range: "1h", __interval: "10m", __rate_interval: "10m", __auto: "10m", "__span.traceId": "0".repeat(32),
};
const LOKI_OWN = ["trace_id", "span_id", "severity_text", "severity_number", "detected_level", "__error__"];
// Of the resource's attributes, only these can select a stream.
const LOKI_INDEXED = ["service_name", "service_instance_id"];

const emitted = JSON.parse(read(emittedFile));
const logNames = new Set([...emitted.logs.map((name) => name.replace(/\W/g, "_")), ...LOKI_OWN]);
const spanNames = new Set(emitted.spans);
const uncheckedTotals = new Set(Object.keys(emitted.totals));

function* queries() {
  for (const file of readdirSync(join(folder, "grafana")).sort()) {
    const dashboard = JSON.parse(read(folder, "grafana", file));
    const variables = { ...GRAFANA_VARIABLES };
    for (const it of dashboard.templating.list) variables[it.name] = it.allValue ?? it.current?.value ?? it.query;
    const query = (title, source, text, more) => ({
      where: `${file}: ${title}`, language: source?.type, text, variables, ...more,
    });

    for (const it of dashboard.templating.list.filter((it) => it.type === "query")) {
      const [, selector, label] = /^label_values\((.+), *(\w+)\)$/.exec(it.query) ?? [];
      yield query(`$${it.name}`, it.datasource, selector ? `count by (${label}) (${selector})` : it.query);
    }
    for (const it of dashboard.annotations?.list ?? []) yield query(it.name, it.datasource, it.expr);
    for (const panel of dashboard.panels.flatMap((panel) => (panel.type === "row" ? panel.panels : panel))) {
      for (const it of panel.targets ?? []) {
        const shown = `${it.legendFormat} ${panel.fieldConfig?.defaults.displayName}`;
        const captions = captures(shown, /(?:\{\{ *|__field\.labels\.)(\w+)/g);
        yield query(panel.title, it.datasource ?? panel.datasource, it.expr ?? it.query, { captions });
      }
    }
  }
  for (const rule of readYaml(folder, "alerts.yml").groups.flatMap((group) => group.rules)) {
    const captions = captures(rule.annotations.summary, /\$labels\.(\w+)/g);
    yield { where: `alerts.yml: ${rule.alert}`, language: "prometheus", text: rule.expr, captions, isAlert: true };
  }
  for (const source of readYaml(folder, "config", "datasources.yml").datasources) {
    const text = source.jsonData?.tracesToLogsV2?.query.replaceAll("$$", "$");
    if (text) yield { where: `datasources.yml: ${source.name}`, language: "loki", text, variables: GRAFANA_VARIABLES };
  }
}

function captures(text, pattern) {
  return [...text.matchAll(pattern)].map((match) => match[1]);
}

/** Every node of the query's syntax tree, outermost first. */
function parse(parser, text) {
  const nodes = [];
  const enter = ({ node, name, type, from, to }) => {
    if (type.isError) throw new Error(`syntax error at character ${from + 1} of ${text}`);
    nodes.push({ name, from, to, node, text: text.slice(from, to) });
  };
  parser.parse(text).iterate({ enter });
  return nodes;
}

/** The nodes of one kind, anywhere or inside another node. */
function all(nodes, name, outer = nodes[0]) {
  return nodes.filter((it) => it.name === name && it.from >= outer.from && it.to <= outer.to);
}

function* checkLogql(nodes, { captions = [] }) {
  const templates = [...all(nodes, "LineFormatExpr"), ...all(nodes, "LabelFormatExpr")];
  const actions = templates.flatMap((it) => captures(it.text, /\{\{(.*?)\}\}/g));
  const names = [
    ...all(nodes, "Identifier").map((it) => it.text),
    ...actions.flatMap((action) => captures(action, /\.([a-z_]\w*)/gi)),
    ...captions,
  ];
  for (const name of names) if (!logNames.has(name)) yield `no log record has ${name}`;
  for (const { text } of all(nodes, "Selector").flatMap((selector) => all(nodes, "Identifier", selector))) {
    if (!LOKI_INDEXED.includes(text)) yield `${text} is not a stream label`;
  }
}

function* checkTraceql(nodes) {
  for (const { text } of all(nodes, "AttributeField")) {
    const name = text.replace(/^(span|resource)?\./, "").replaceAll('"', "");
    if (!spanNames.has(name)) yield `no span has ${name}`;
  }
}

async function* checkPromql(nodes, { where, text, captions = [], isAlert }) {
  if (isAlert) {
    const [value, comparison] = [nodes[1].node.firstChild, nodes[1].node.firstChild?.nextSibling];
    if (!/^(Gtr|Gte|Lss|Lte|Eql|Neq)$/.test(comparison?.name)) throw new Error("it does not end in a comparison");
    text = text.slice(0, value.to);
  }

  const groupings = [...all(nodes, "AggregateExpr"), ...all(nodes, "BinaryExpr")].map(({ node, from, to }) => {
    const clause = node.getChild("AggregateModifier") ?? node.getChild("MatchingModifierClause");
    return { from, to, labels: clause ? all(nodes, "LabelName", clause) : [] };
  });
  for (const selector of all(nodes, "VectorSelector")) {
    const metric = all(nodes, "Identifier", selector)[0]?.text ?? selector.text;
    const series = await ask("series", { "match[]": metric });
    if (series.length === 0) {
      yield `there is no metric ${metric}`;
      return;
    }
    const around = groupings.filter((it) => it.from <= selector.from && it.to >= selector.to);
    for (const label of [...all(nodes, "LabelName", selector), ...around.flatMap((it) => it.labels)]) {
      if (!series.some((it) => label.text in it)) yield `no series of ${metric} has ${label.text}`;
    }
    // A fallback such as `or vector(0)` would hide a selector that matches nothing.
    if (/="/.test(selector.text.replaceAll('!="', "")) && !(await ask("series", { "match[]": selector.text })).length) {
      yield `no series matches ${selector.text}`;
    }
  }

  // An alert on silence has no value now, and must have one in an hour.
  const isOnSilence = /\b(absent|unless)\b/.test(text);
  if (isOnSilence && (await ask("query", { query: text })).result.length) yield "it fires while metrics arrive";
  const time = Date.now() / 1000 + (isOnSilence ? 3600 : 0);
  const rows = (await ask("query", { query: text, time })).result.filter((row) => row.value[1] !== "NaN");
  if (where in emitted.totals) {
    const shown = Number(rows[0]?.value[1]);
    if (shown !== emitted.totals[where]) yield `it shows ${shown}, and the trail has ${emitted.totals[where]}`;
    uncheckedTotals.delete(where);
  }
  if (rows.length === 0) yield `no data for ${text}`;
  else for (const name of captions) if (!rows.some((row) => name in row.metric)) yield `its result has no ${name}`;
}

async function ask(endpoint, parameters) {
  const url = `${prometheus.replace(/\/$/, "")}/api/v1/${endpoint}?${new URLSearchParams(parameters)}`;
  const reply = await fetch(url, { signal: AbortSignal.timeout(20_000) });
  if (!reply.ok) throw new Error(`${endpoint} answered ${reply.status}: ${await reply.text()}`);
  return (await reply.json()).data;
}

const failures = new Set();
let count = 0;
for (const query of queries()) {
  const fail = (problem) => failures.add(`${query.where}: ${problem}`.replace(/\s+/g, " "));
  count += 1;
  try {
    const language = LANGUAGES[query.language];
    if (!language || !query.text) throw new Error("it has no query, or no known data source");
    const text = query.text.replace(/\$(?:\{([\w.]+)(?::\w+)?\}|([a-z_]\w*))/gi, (whole, braced, bare) => {
      const value = query.variables?.[braced ?? bare];
      if (value === undefined) throw new Error(`there is no variable ${whole}`);
      return value;
    });
    for await (const problem of language.check(parse(language.parser, text), { ...query, text })) fail(problem);
  } catch (error) {
    fail(error.cause ? `${error.message}: ${error.cause.message}` : error.message);
  }
}
for (const where of uncheckedTotals) failures.add(`${where}: there is no such panel`);
console.log(failures.size ? [...failures].join("\n") : `${count} queries checked`);
process.exitCode = failures.size ? 1 : 0;
