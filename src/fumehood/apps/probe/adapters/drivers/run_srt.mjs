// run_srt.mjs LIBRARY JOB TOLD
import { spawn } from "node:child_process";
import { once } from "node:events";
import { readFileSync, writeFileSync } from "node:fs";
import { constants } from "node:os";
import { pathToFileURL } from "node:url";

const [library, jobFile, toldFile] = process.argv.slice(2);
const { SandboxManager, SandboxRuntimeConfigSchema } = await import(pathToFileURL(library));
const { request, settings } = JSON.parse(readFileSync(jobFile, "utf8"));

function matches(glob, path) {
  const piece = (text) => ({ "**": ".*", "*": "[^/]*" })[text] ?? `\\${text}`;
  return new RegExp(`^${glob.replace(/\*\*?|[.+?^${}()|[\]\\]/g, piece)}$`).test(path);
}

// srt has no rules of its own for methods and paths: it calls a function of its user's.
async function filterRequest({ method, url }) {
  const { host, pathname } = new URL(url);
  if (host !== new URL(request.service.url).host) return { action: "allow" };
  const path = new URL(decodeURIComponent(pathname), url).pathname;
  const rules = request.service.rules.filter((rule) => rule.method === method && matches(rule.path, path));
  const allowed = rules.length > 0 && rules.every((rule) => rule.effect === "allow");
  return allowed ? { action: "allow" } : { action: "deny", reason: `no rule allows ${method} ${path}` };
}

if (request.service) settings.network.filterRequest = filterRequest;
await SandboxManager.initialize(SandboxRuntimeConfigSchema.parse(settings), undefined, true);

// The probe's servers are on loopback, which clients would otherwise try to reach directly.
const words = ["env", "-u", "NO_PROXY", "-u", "no_proxy", ...request.argv];
if (request.network === "proxy") {
  // srt starts its relay on port 3128 (0C38) in the background, and a quick workload can get there first.
  const wait = "for _ in $(seq 200); do grep -qs ':0C38 ' /proc/net/tcp /proc/net/tcp6 && break; sleep 0.01; done";
  words.unshift("sh", "-c", `${wait}; exec "$@"`, "sh");
}
const command = words.map((word) => `'${word.replaceAll("'", "'\\''")}'`).join(" ");
const wrapped = await SandboxManager.wrapWithSandbox(command, undefined, undefined, undefined, { commandId: "probe" });
const child = spawn(`exec ${wrapped}`, { shell: true, stdio: "inherit" });
process.on("SIGTERM", () => child.kill("SIGTERM"));
const [code, signal] = await once(child, "exit");

const denials = SandboxManager.annotateStderrWithSandboxFailures("probe", "");
const capabilities = JSON.stringify({
  dependencies: SandboxManager.checkDependencies(),
  filesystem: { read: SandboxManager.getFsReadConfig(), write: SandboxManager.getFsWriteConfig() },
  network: SandboxManager.getNetworkRestrictionConfig(),
});
writeFileSync(toldFile, JSON.stringify({ denials, capabilities }));
SandboxManager.cleanupAfterCommand();
await SandboxManager.reset();
process.exit(code ?? 128 + constants.signals[signal]);
