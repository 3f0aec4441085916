// npm's oidc-provider on loopback, and beside it the two things that a test needs to know.
// Arguments: the node_modules directory, and the access tokens' lifetime in seconds.
import { once } from "node:events";
import { createServer } from "node:http";
import { join } from "node:path";
import { pathToFileURL } from "node:url";

const [modules, lifetime] = process.argv.slice(2);
const { default: Provider } = await import(pathToFileURL(join(modules, "oidc-provider/lib/index.js")));

const server = createServer().listen(0, "127.0.0.1");
await once(server, "listening");
const issuer = `http://127.0.0.1:${server.address().port}`;

const provider = new Provider(issuer, {
  clockTolerance: 0,
  rotateRefreshToken: true,
  ttl: { AccessToken: Number(lifetime) },
  features: {
    registration: { enabled: true },
    resourceIndicators: {
      enabled: true,
      getResourceServerInfo: (_, resource) => ({ audience: resource, scope: "notes" }),
    },
  },
});

const grants = [];
provider.on("grant.success", (ctx) => grants.push({ type: ctx.oidc.params.grant_type, ...ctx.body }));
provider.on("grant.error", (_, error) => grants.push({ type: "error", error: error.error }));

const serve = provider.callback();
server.on("request", async (request, response) => {
  const url = new URL(request.url, issuer);
  if (url.pathname === "/test/grants") {
    response.end(JSON.stringify(grants));
  } else if (url.pathname === "/test/token") {
    const token = await provider.AccessToken.find(url.searchParams.get("value"));
    response.end(JSON.stringify(token ?? null));
  } else {
    serve(request, response);
  }
});
console.log(`issuer ${issuer}`);
