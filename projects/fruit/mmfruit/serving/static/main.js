// Starting the page: the token, the tabs, and dropped or pasted files.

import { hasToken, requestJson, storeToken } from "./api.js";
import { getElement, setText } from "./dom.js";
import { ImageView } from "./image-view.js";
import { LiveView } from "./live-view.js";

/** Move a token from the URL's fragment to the session, so that it is not left in the address bar. */
function takeUrlToken() {
  const token = location.hash.match(/^#token=(.+)/)?.[1];
  if (!token) return false;
  storeToken(token);
  history.replaceState(null, "", location.pathname);
  return true;
}

function showTab(tab, info) {
  getElement("image-tab").ariaPressed = tab === "image";
  getElement("live-tab").ariaPressed = tab === "live";
  getElement("image-view").hidden = tab !== "image";
  getElement(info.source ? "live-view" : "no-source-view").hidden = tab !== "live";
}

function acceptFiles(onFile) {
  document.ondragover = (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.add("dragging-file");
  };
  document.ondragleave = () => document.body.classList.remove("dragging-file");
  document.ondrop = (event) => {
    event.preventDefault();
    document.body.classList.remove("dragging-file");
    onFile(event.dataTransfer.files[0]);
  };
  document.onpaste = (event) => onFile(event.clipboardData.files[0]);
}

function startViews(info) {
  const imageView = new ImageView(info);
  if (info.source) new LiveView(info);
  setText("model-name", info.model);
  getElement("image-tab").onclick = () => showTab("image", info);
  getElement("live-tab").onclick = () => showTab("live", info);
  showTab(info.source ? "live" : "image", info);
  acceptFiles((file) => {
    if (!file) return;
    showTab("image", info);
    imageView.detectFile(file);
  });
}

function showError(error) {
  const needsToken = error.status === 401;
  getElement("token-form").hidden = !needsToken;
  if (!needsToken) setText("page-error", error.message);
  else if (hasToken()) setText("page-error", "The server did not accept this token.");
}

getElement("token-form").onsubmit = (event) => {
  event.preventDefault();
  storeToken(getElement("token-input").value);
  location.reload();
};
window.onhashchange = () => takeUrlToken() && location.reload();
takeUrlToken();
requestJson("info").then(startViews, showError);
