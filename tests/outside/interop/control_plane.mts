// A small control plane, typed by openapi-typescript, that has only an exec channel.
// Usage: node control_plane.mjs TOKEN SERVER_COMMAND_AS_JSON TUNNEL...

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { randomUUID } from "node:crypto";
import { request } from "node:http";
import { Duplex } from "node:stream";
import { buffer } from "node:stream/consumers";

import createClient from "openapi-fetch";

import type { components, paths } from "./paddock.js";

type Schemas = components["schemas"];

const [controlToken, serverCommand, tunnel, ...tunnelArgs] = process.argv.slice(2);
const [command, ...args]: string[] = JSON.parse(serverCommand);

async function throughTunnel(input: Request): Promise<Response> {
  const body = Buffer.from(await input.arrayBuffer());
  const child = spawn(tunnel, tunnelArgs, { stdio: ["pipe", "pipe", "inherit"] });
  const options = {
    method: input.method,
    headers: { ...Object.fromEntries(input.headers), "content-length": body.length },
    createConnection: () => Duplex.from({ readable: child.stdout, writable: child.stdin }),
  };
  return new Promise((resolve, reject) => {
    request(input.url, options, async (reply) => {
      const data = await buffer(reply);
      resolve(new Response(data.length ? new Uint8Array(data) : null, { status: reply.statusCode }));
    })
      .on("error", reject)
      .end(body);
  });
}

function clientWith(token: string) {
  const headers = { Authorization: `Bearer ${token}` };
  return createClient<paths>({ baseUrl: "http://paddock", headers, fetch: throughTunnel });
}

const paddock = clientWith(controlToken);
const path = { environmentId: "local" };
const serverPath = { ...path, serverId: "notes" };

// Fields with defaults are left out, and a rule has a JSON Schema in it.
const server: Schemas["ConfiguredServer"] = {
  name: "notes",
  transport: "stdio",
  command,
  args,
  enabled: true,
  authentication: "none",
  toolPolicy: { mode: "all", tools: [] },
  material: { env: { API_KEY: "a-key-of-the-tenant" } },
  settings: { idleStopSeconds: 60 },
  confinement: { processes: 64 },
  rules: [{ tools: ["echo"], arguments: { properties: { text: { maxLength: 5 } } } }],
};
const applied = await paddock.PUT("/v1/environments/{environmentId}/mcp-config", {
  params: { path },
  body: { version: 1, servers: [server] },
});
assert.deepEqual(applied.data?.data.created, ["notes"]);

const trial = await paddock.POST(
  "/v1/environments/{environmentId}/mcp-servers/{serverId}/rules/verdict",
  { params: { path: serverPath }, body: { tool: "echo", arguments: { text: "too long" } } },
);
assert.equal(trial.data?.data.verdict, "deny");

const patched = await paddock.PATCH(
  "/v1/environments/{environmentId}/mcp-servers/{serverId}/config",
  {
    params: { path: serverPath },
    body: { confinement: null, rules: [{ tools: ["*"], arguments: { maxProperties: 3 } }] },
  },
);
assert.ok(patched.data && "etag" in patched.data.data);

const header = { "Idempotency-Key": randomUUID() };
const startRun = () =>
  paddock.POST("/v1/environments/{environmentId}/runs", {
    params: { path, header },
    body: { label: "nightly" },
  });
const run = (await startRun()).data!.data;
assert.equal((await startRun()).data?.data.id, run.id);

const refused = await paddock.DELETE("/v1/environments/{environmentId}/mcp-servers/{serverId}", {
  params: { path: serverPath },
});
assert.ok(refused.error?.error.code === "environment_busy");
assert.deepEqual(
  refused.error.error.details?.holders?.map((holder) => holder.label),
  ["nightly"],
);
await paddock.DELETE("/v1/environments/{environmentId}/runs/{leaseId}", {
  params: { path: { ...path, leaseId: run.id } },
});

const issued = await paddock.POST("/v1/environments/{environmentId}/tokens", {
  params: { path },
  body: { name: "dashboard", role: "read" },
});
const reader = clientWith(issued.data!.data.token);
const metrics: string | undefined = (await reader.GET("/metrics", { parseAs: "text" })).data;
assert.match(metrics ?? "", /# TYPE/);
const events = await reader.GET("/v1/environments/{environmentId}/events", {
  params: { path, query: { type: "lease.*" } },
});
assert.ok(events.data && "data" in events.data);
const types: Schemas["EventType"][] = events.data.data.map((event) => event.type);
assert.deepEqual(types, ["lease.acquired", "lease.released"]);

// These show that the types are not simply `any`.
// @ts-expect-error
"environment_bussy" satisfies Schemas["ErrorCode"];
// @ts-expect-error
"lease.aquired" satisfies Schemas["Event"]["type"];
// @ts-expect-error
({ tools: ["echo"], deny: "yes" }) satisfies Schemas["Rule"];

console.log("done");
