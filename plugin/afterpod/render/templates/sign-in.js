// Trades the code of `afterpod ui` for a session, and then lets the tabs that wait for one go on.

const home = document.querySelector("#sign-in").dataset.home;
const tabs = new BroadcastChannel(home);
const isLanding = location.pathname === `${home}sign-in`;
const goOn = () => (isLanding ? location.replace(home + location.search) : location.reload());
tabs.onmessage = goOn;

async function signIn() {
  const code = new URLSearchParams(location.hash.slice(1)).get("code");
  if (!isLanding || !code) return;
  history.replaceState(null, "", location.pathname + location.search);
  const response = await fetch(location.pathname, { method: "POST", headers: { "X-Afterpod-Code": code } });
  if (response.ok) {
    tabs.postMessage("signed in");
    goOn();
  } else {
    document.querySelector(".notice").hidden = false;
  }
}

addEventListener("hashchange", signIn);
signIn();
